//! Internal to Apogee: client protocols, turned into broker calls.
