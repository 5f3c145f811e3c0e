//! How a group's retry policy is written: `default`, `1s,5s,30s`, or `1s..10m` with perhaps `x3`.

use std::time::Duration;

use apogee_client::admin::RetryPolicy;

const DEFAULT_MULTIPLIER: u64 = 2;

pub fn parse(text: &str) -> Result<RetryPolicy, &'static str> {
    let delay = |text: &str| humantime::parse_duration(text).ok();
    let policy = || match text.split_once("..") {
        None if text == "default" => Some(RetryPolicy::Default),
        None => text.split(',').map(step).collect::<Option<_>>().map(RetryPolicy::Steps),
        Some((initial, rest)) => {
            let (max, multiplier) = match rest.split_once('x') {
                Some((max, multiplier)) => (max, multiplier.parse().ok()?),
                None => (rest, DEFAULT_MULTIPLIER),
            };
            Some(RetryPolicy::Exponential { initial: delay(initial)?, max: delay(max)?, multiplier })
        }
    };
    policy().ok_or("write `default`, a delay for each retry as in 1s,5s,30s, or a growing one as in 1s..10m or 1s..10mx3")
}

/// `1s 5s` is a list to whoever knows `messageDelayLevel`, but six seconds to the parser.
fn step(text: &str) -> Option<Duration> {
    humantime::parse_duration(text).ok().filter(|_| !text.trim().contains(' '))
}

pub fn text(policy: &RetryPolicy) -> String {
    let delay = |delay: &Duration| humantime::format_duration(*delay).to_string().replace(' ', "");
    match policy {
        RetryPolicy::Default => "default".into(),
        RetryPolicy::Steps(steps) => steps.iter().map(delay).collect::<Vec<_>>().join(","),
        RetryPolicy::Exponential { initial, max, multiplier } => {
            format!("{}..{}x{multiplier}", delay(initial), delay(max))
        }
        other => format!("{other:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_is_printed_as_it_is_written() {
        for written in ["default", "100ms,1m30s,2h", "1s..10mx3"] {
            assert_eq!(text(&parse(written).unwrap()), written);
        }
        assert_eq!(parse("1s..1h"), parse("1s..1hx2"));
        assert!(["", "1s,", "1s 5s", "1s..", "1s..1hx", "5"].iter().all(|bad| parse(bad).is_err()));
    }
}
