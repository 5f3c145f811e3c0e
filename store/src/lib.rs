//! Internal to Apogee: the commitlog, its indexes and recovery.
