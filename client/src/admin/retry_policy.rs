//! How long a group's failed messages wait, and its form on the wire.

use std::time::Duration;

use apogee_common::remoting::bodies::{RetryGrowth, RetryPolicyData, RetryPolicyKind, RetrySteps};

use crate::{Error, Result};

/// RocketMQ's table of steps mirrors its delay levels, where the first retry takes the third.
const UNUSED_STEPS: usize = 2;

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
                let used = &next[UNUSED_STEPS.min(next.len() - 1)..];
                Self::Steps(used.iter().copied().map(Duration::from_millis).collect())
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
            Self::Steps(ref steps) => {
                let first = steps.first().ok_or(Error::invalid("a retry policy needs at least one delay"))?;
                let next = std::iter::repeat_n(first, UNUSED_STEPS).chain(steps).map(|step| millis(*step));
                data.customized_retry_policy = Some(RetrySteps { next: next.collect::<Result<_>>()? });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_step_goes_where_rocketmq_looks_for_it() {
        let policy = RetryPolicy::Steps([1, 5].map(Duration::from_secs).into());
        let mut data = policy.encode().unwrap();
        assert_eq!(data.customized_retry_policy.as_ref().unwrap().next, [1000, 1000, 1000, 5000]);
        assert_eq!(RetryPolicy::decode(&data), policy);
        data.customized_retry_policy = Some(RetrySteps { next: vec![7, 8] });
        assert_eq!(RetryPolicy::decode(&data), RetryPolicy::Steps(vec![Duration::from_millis(8)]));
    }
}
