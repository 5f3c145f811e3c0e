//! Internal to Apogee: routes and broker liveness.
