//! How long to pause before trying again.

use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// The pause after a failure that `earlier` ones came before.
pub(crate) fn pause(earlier: u32) -> Duration {
    FIRST_PAUSE.saturating_mul(2u32.saturating_pow(earlier)).min(MAX_PAUSE)
}
