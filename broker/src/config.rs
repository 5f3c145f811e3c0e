//! What an operator chooses about a broker, and the limits that nobody does.

use apogee_common::remoting::MAX_FRAME_BYTES;

/// Per topic. A topic's statistics, with a line for each queue, still fit in a frame.
pub(crate) const MAX_QUEUES: u32 = 65_536;
pub(crate) const MAX_TOPICS: usize = 200_000;
pub(crate) const MAX_GROUPS: usize = 100_000;
/// Committed offsets, over all groups and queues.
pub(crate) const MAX_OFFSETS: usize = 2_000_000;
/// The keys and values of one topic's or group's attributes.
pub(crate) const MAX_ATTRIBUTE_BYTES: usize = 16 << 10;
pub(crate) const MAX_RETRY_STEPS: usize = 1024;

#[derive(Clone, Debug)]
pub struct Config {
    pub cluster: String,
    pub name: String,
    /// Of one body, or of a whole batch. At most [`Config::MAX_MESSAGE_BYTES`].
    pub max_message_bytes: usize,
    pub auto_create_topics: bool,
    pub auto_create_groups: bool,
    /// The most queues that a topic gets when it is created on first use. Its producer may ask for fewer.
    pub default_queues: u32,
}

impl Config {
    /// Leaves room in a frame for a header and the rest of a record.
    pub const MAX_MESSAGE_BYTES: usize = MAX_FRAME_BYTES - (1 << 20);
    pub const MAX_QUEUES: u32 = MAX_QUEUES;
}

impl Default for Config {
    fn default() -> Self {
        Self {
            cluster: "DefaultCluster".into(),
            name: "broker-a".into(),
            max_message_bytes: 4 << 20,
            auto_create_topics: true,
            auto_create_groups: true,
            default_queues: 8,
        }
    }
}
