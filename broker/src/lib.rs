//! Internal to Apogee: what a broker decides.
