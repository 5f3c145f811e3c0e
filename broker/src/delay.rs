//! The ways that a message asks to be delivered later, and the time that each comes to.

use std::time::Duration;

use apogee_common::{Timestamp, properties};

use crate::copy::number;
use crate::error::quoted;
use crate::{Config, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    /// From 1. One above the highest is the highest.
    Level(u64),
    For(Duration),
    Until(Timestamp),
}

impl Delay {
    pub(crate) const PROPERTIES: [&str; 4] =
        [properties::DELAY_LEVEL, properties::DELAY_SECONDS, properties::DELAY_MS, properties::DELIVER_AT_MS];

    /// What the first of [`Self::PROPERTIES`] that is set asks for. Level 0 is not set.
    pub(crate) fn asked_by(message_properties: &[u8]) -> Result<Option<Self>, Error> {
        let mut values = [None; 4];
        for (name, value) in properties::iter(message_properties) {
            if let Some(index) = Self::PROPERTIES.iter().position(|known| known.as_bytes() == name) {
                let unreadable = || {
                    let (name, value) = (Self::PROPERTIES[index], quoted(&String::from_utf8_lossy(value)));
                    Error::BadMessage(format!("the property {name} must be a whole number, not `{value}`"))
                };
                values[index] = Some(number(value).ok_or_else(unreadable)?.max(0) as u64);
            }
        }
        Ok(match values {
            [Some(level @ 1..), ..] => Some(Self::Level(level)),
            [_, Some(seconds), ..] => Some(Self::For(Duration::from_secs(seconds))),
            [_, _, Some(ms), _] => Some(Self::For(Duration::from_millis(ms))),
            [.., time] => time.map(|time| Self::Until(Timestamp(time))),
        })
    }

    pub(crate) fn due(self, config: &Config, sent_at: Timestamp) -> Timestamp {
        let levels = &config.delay_levels;
        match self {
            Self::Level(level) => {
                Self::For(levels[level.clamp(1, levels.len() as u64) as usize - 1]).due(config, sent_at)
            }
            Self::For(Duration::ZERO) => sent_at,
            // `sent_at` is rounded down, and a timer must not be early even by that much.
            Self::For(delay) => sent_at + delay + Duration::from_millis(1),
            Self::Until(time) => time,
        }
    }

    pub(crate) fn check(self, config: &Config, now: Timestamp) -> Result<(), Error> {
        let ahead = match self {
            Self::Level(_) => Duration::ZERO,
            Self::For(delay) => delay,
            Self::Until(time) => time.since(now),
        };
        if ahead > config.max_delay {
            let (asked, limit) = (ahead.as_secs_f64(), config.max_delay.as_secs_f64());
            return Err(Error::BadMessage(format!(
                "a delay of {asked} s exceeds the limit of {limit} s; ask for less, or raise `max_delay` on the broker"
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn due(pairs: &str) -> Result<Option<u64>, Error> {
        let delay = Delay::asked_by(pairs.replace('=', "\u{1}").replace(',', "\u{2}").as_bytes())?;
        delay.map_or(Ok(()), |delay| delay.check(&Config::default(), Timestamp(100)))?;
        Ok(delay.map(|delay| delay.due(&Config::default(), Timestamp(100)).0))
    }

    #[test]
    fn the_first_property_that_is_set_counts() {
        assert_eq!(due("TIMER_DELAY_SEC=7,DELAY=2"), Ok(Some(5101)));
        assert_eq!(due("DELAY=0,TIMER_DELAY_MS=9,TIMER_DELAY_SEC=7"), Ok(Some(7101)));
        assert_eq!(due("TIMER_DELIVER_MS=500,TIMER_DELAY_MS=9"), Ok(Some(110)));
        assert_eq!(due("TIMER_DELIVER_MS=500"), Ok(Some(500)));
        assert_eq!(due("DELAY=-1,TAGS=paid"), Ok(None));
    }

    #[test]
    fn a_high_level_is_clamped_and_a_long_or_unreadable_delay_is_refused() {
        assert_eq!(due("DELAY=99"), Ok(Some(7_200_101)));
        assert_eq!(due("TIMER_DELAY_SEC=34560000"), Ok(Some(34_560_000_101)));
        for refused in ["TIMER_DELAY_SEC=34560001", "TIMER_DELAY_SEC=9223372036854775807", "DELAY=soon"] {
            assert!(matches!(due(refused), Err(Error::BadMessage(_))), "{refused}");
        }
    }
}
