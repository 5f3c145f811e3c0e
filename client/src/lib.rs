//! The Rust SDK for Apogee and Apache RocketMQ.
