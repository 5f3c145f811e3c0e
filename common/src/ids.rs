//! A type for each kind of number, so that one cannot be passed for another.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $(#[$doc])*
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

macro_rules! counts {
    ($name:ident) => {
        impl Add<u64> for $name {
            type Output = Self;
            fn add(self, distance: u64) -> Self {
                Self(self.0 + distance)
            }
        }

        impl Sub for $name {
            type Output = u64;
            fn sub(self, earlier: Self) -> u64 {
                self.0 - earlier.0
            }
        }
    };
}

number! {
    /// Bytes from the start of the commitlog. It names a message for ever.
    LogPosition(u64)
}
number! {
    /// Messages from the start of one queue.
    #[derive(Serialize, Deserialize)]
    QueueOffset(u64)
}
number! {
    /// One life of a topic: a name that is deleted and created again gets a new id.
    #[derive(Serialize, Deserialize)]
    TopicId(u32)
}
number! {
    /// A queue's number within its topic on one broker.
    #[derive(Serialize, Deserialize)]
    QueueId(u32)
}
number! {
    /// Milliseconds since 1970, UTC.
    #[derive(Serialize, Deserialize)]
    Timestamp(u64)
}
counts!(LogPosition);
counts!(QueueOffset);

/// In JSON it is text: after a restore it can pass 2⁵³, which many readers would round.
impl Serialize for LogPosition {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        if to.is_human_readable() { to.collect_str(self) } else { to.serialize_u64(self.0) }
    }
}

impl<'de> Deserialize<'de> for LogPosition {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match from.is_human_readable() {
            true => String::deserialize(from)?.parse().map(Self).map_err(serde::de::Error::custom),
            false => u64::deserialize(from).map(Self),
        }
    }
}

/// One queue of one broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueKey {
    pub topic: TopicId,
    pub queue: QueueId,
}

impl Timestamp {
    /// The end of the year 9999, past which RFC 3339 and some SDKs fail. A sender's clock can say anything.
    pub const LATEST: Self = Self(253_402_300_799_999);

    pub fn now() -> Self {
        #[cfg(feature = "simulation")]
        if let Some(now) = crate::machine::simulated::with(|machine| machine.now()) {
            return now;
        }
        SystemTime::now().into()
    }

    /// Zero if `earlier` is in fact later, as it is after the clock steps back.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

/// It saturates, since clients choose delays.
impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(later.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, earlier: Duration) -> Self {
        Self(self.0.saturating_sub(earlier.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as u64))
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        UNIX_EPOCH + Duration::from_millis(time.0)
    }
}
