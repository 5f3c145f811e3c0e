//! The feature level, which gates each new kind of record in the log and of message between nodes.

use std::sync::LazyLock;

/// Where every log and every cluster begins.
pub const FIRST: u32 = 1;
const NEWEST: u32 = 1;

/// The highest level that this binary supports. `APOGEE_PRETEND_LEVEL` makes one up, to rehearse an upgrade.
pub fn supported() -> u32 {
    static SUPPORTED: LazyLock<u32> = LazyLock::new(|| {
        std::env::var("APOGEE_PRETEND_LEVEL").ok().and_then(|level| level.parse().ok()).unwrap_or(NEWEST)
    });
    *SUPPORTED
}

/// Why a node has to stop that finds its cluster at this level.
pub fn too_high(level: u32, supported: u32) -> String {
    format!(
        "the cluster is at feature level {level}, and this Apogee supports only {supported}; run a newer one"
    )
}
