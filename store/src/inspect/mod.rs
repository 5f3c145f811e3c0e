//! Reads all of a stopped store, to check it, print it, or get it past damage.

mod salvage;
mod survey;

pub use salvage::{Loss, salvage};
pub use survey::{Content, Item, Survey, survey};
