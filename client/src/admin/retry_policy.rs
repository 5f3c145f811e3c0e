//! How long a group's failed messages wait, and its form on the wire.

use std::time::Duration;

use apogee_common::remoting::bodies::{RetryGrowth, RetryPolicyData, RetryPolicyKind, RetrySteps};

use crate::{Error, Result};

/// How long a broker keeps a failed message before each retry, unless the consumer says how long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RetryPolicy {
    /// The broker's delay levels from the third: 10 s, 30 s, 1 min and so on to 2 h.
    Default,
    /// One delay for each retry. The last one repeats.
    Steps(Vec<Duration>),
    /// Each delay is a multiple of the one before.
    Exponential {
        /// The first delay.
        initial: Duration,
        /// No delay is longer.
        max: Duration,
        /// At least 1.
        multiplier: u64,
    },
}

impl RetryPolicy {
    pub(super) fn decode(data: &RetryPolicyData) -> Self {
        match (data.kind, &data.customized_retry_policy) {
            (RetryPolicyKind::Customized, Some(RetrySteps { next })) if !next.is_empty() => {
                Self::Steps(next.iter().copied().map(Duration::from_millis).collect())
            }
            (RetryPolicyKind::Customized, _) => Self::Default,
            (RetryPolicyKind::Exponential, _) => {
                let RetryGrowth { initial, max, multiplier } =
                    data.exponential_retry_policy.unwrap_or_default();
                let [initial, max] = [initial, max].map(Duration::from_millis);
                Self::Exponential { initial, max, multiplier }
            }
        }
    }

    pub(super) fn encode(&self) -> Result<RetryPolicyData> {
        let mut data = RetryPolicyData::default();
        match *self {
            Self::Default => {}
            Self::Steps(ref steps) if steps.is_empty() => {
                return Err(Error::invalid("a retry policy needs at least one delay"));
            }
            Self::Steps(ref steps) => {
                let next = steps.iter().copied().map(millis).collect::<Result<_>>()?;
                data.customized_retry_policy = Some(RetrySteps { next });
            }
            Self::Exponential { initial, max, multiplier } => {
                if initial > max || !(1..=i64::MAX as u64).contains(&multiplier) {
                    return Err(Error::invalid(
                        "a retry policy's first delay must not exceed its longest, and its multiplier is at least 1",
                    ));
                }
                data.kind = RetryPolicyKind::Exponential;
                data.exponential_retry_policy =
                    Some(RetryGrowth { initial: millis(initial)?, max: millis(max)?, multiplier });
            }
        }
        Ok(data)
    }
}

fn millis(delay: Duration) -> Result<u64> {
    match i64::try_from(delay.as_millis()) {
        Ok(millis @ 1..) => Ok(millis as u64),
        Ok(_) => Err(Error::invalid(format_args!("a retry cannot wait {delay:?}; the least is 1ms"))),
        Err(_) => Err(Error::invalid(format_args!("a retry cannot wait {delay:?}; choose a shorter delay"))),
    }
}
