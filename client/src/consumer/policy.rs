//! Whether a message that failed gets another attempt, and when. What the consumer set comes first, and the
//! group's settings fill in the rest.

use std::time::Duration;

use apogee_common::catalog::{DELAY_LEVELS, GroupConfig};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    /// After this long, or as the group's policy says.
    Retry(Option<Duration>),
    GiveUp,
}

#[derive(Clone, Copy)]
pub(super) struct Policy<'a> {
    pub max_attempts: Option<u32>,
    pub backoff: Option<&'a [Duration]>,
}

impl Policy<'_> {
    /// What follows the failure of `attempt`, as far as the caller and the consumer's own settings say.
    pub fn after(self, attempt: u32, asked: Next) -> Next {
        match asked {
            _ if self.max_attempts.is_some_and(|limit| attempt >= limit) => Next::GiveUp,
            Next::Retry(None) => Next::Retry(self.backoff.and_then(|steps| step(steps, attempt))),
            asked => asked,
        }
    }

    pub fn needs_group(self, next: Next) -> bool {
        matches!(next, Next::Retry(delay) if delay.is_none() || self.max_attempts.is_none())
    }

    /// Fills in `next` as a broker would for a send-back. `None` gives up, which an unknown limit never does.
    pub fn delay_in_place(self, attempt: u32, next: Next, group: Option<&GroupConfig>) -> Option<Duration> {
        let Next::Retry(delay) = next else { return None };
        let limit = group.filter(|_| self.max_attempts.is_none()).map(|group| group.max_retries);
        if limit.is_some_and(|retries| i64::from(attempt) > retries.into()) {
            return None;
        }
        let by_group = group.and_then(|group| group.retry_policy.delay_after(attempt.saturating_sub(1)));
        delay.or(by_group).or(step(&DELAY_LEVELS, attempt).map(Duration::from_secs))
    }
}

/// The last step repeats.
fn step<T: Copy>(steps: &[T], attempt: u32) -> Option<T> {
    steps.get(attempt.saturating_sub(1) as usize).or(steps.last()).copied()
}

/// For Apache RocketMQ, which delays a retry by levels alone. They count from 1.
pub(super) fn nearest_level(delay: Duration) -> usize {
    let levels = (1..).zip(DELAY_LEVELS.map(Duration::from_secs));
    levels.min_by_key(|(_, level)| level.abs_diff(delay)).map_or(1, |(number, _)| number)
}

#[cfg(test)]
mod tests {
    use apogee_common::catalog::RetryPolicy;

    use super::*;

    const UNSET: Policy = Policy { max_attempts: None, backoff: None };

    /// The delays of a message that fails for ever, up to 20.
    fn seconds(policy: Policy, group: Option<&GroupConfig>) -> Vec<u64> {
        let delay = |attempt| policy.delay_in_place(attempt, policy.after(attempt, Next::Retry(None)), group);
        (1..=20).map_while(delay).map(|delay| delay.as_secs()).collect()
    }

    #[test]
    fn the_consumers_settings_win_and_the_groups_fill_in() {
        let retry_policy = RetryPolicy::Exponential { initial_ms: 2000, max_ms: 9000, multiplier: 3 };
        let group = GroupConfig { max_retries: 3, retry_policy, ..GroupConfig::default() };
        let steps = [4, 7].map(Duration::from_secs);
        assert_eq!(seconds(UNSET, Some(&group)), [2, 6, 9]);
        assert_eq!(seconds(Policy { backoff: Some(&steps), ..UNSET }, Some(&group)), [4, 7, 7]);
        assert_eq!(seconds(Policy { max_attempts: Some(6), ..UNSET }, Some(&group)), [2, 6, 9, 9, 9]);
        assert_eq!(seconds(UNSET, Some(&GroupConfig::default())), DELAY_LEVELS[..16]);
    }

    #[test]
    fn a_message_is_not_given_up_while_the_groups_limit_is_unknown() {
        assert_eq!(seconds(UNSET, None).len(), 20);
    }

    #[test]
    fn a_chosen_delay_buys_no_attempt_past_the_limit() {
        let (policy, soon) = (Policy { max_attempts: Some(2), ..UNSET }, Next::Retry(Some(Duration::ZERO)));
        assert_eq!([1, 2].map(|attempt| policy.after(attempt, soon)), [soon, Next::GiveUp]);
    }

    #[test]
    fn any_delay_has_a_nearest_level() {
        let delays = [0, 2, 4, 10, 50, u64::MAX].map(Duration::from_secs);
        assert_eq!(delays.map(nearest_level), [1, 1, 2, 3, 5, 18]);
    }
}
