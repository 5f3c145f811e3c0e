//! Internal to Apogee, with no stable API: client protocols, turned into broker calls.
//!
//! A gateway knows a wire format and its clients' habits. What is allowed, and what happens, is the broker's.

pub mod classic;
