//! Whether a broker is running out of topics, groups or offsets. None of them expires by itself.

use apogee_common::remoting::extensions::Finding;

use super::{finding, is_filling};
use crate::Catalog;
use crate::config::{MAX_GROUPS, MAX_OFFSETS, MAX_TOPICS};

pub(super) fn check(catalog: &Catalog) -> Vec<Finding> {
    let counts = [
        (catalog.topics.len(), MAX_TOPICS, "topics", "topic"),
        (catalog.groups.len(), MAX_GROUPS, "groups", "group"),
        (catalog.offset_count, MAX_OFFSETS, "committed offsets", "group"),
    ];
    let filling = counts.into_iter().filter(|(used, limit, ..)| is_filling(*used as u64, *limit as u64));
    Vec::from_iter(filling.map(|(used, limit, what, noun)| {
        let problem =
            format!("It has {used} of the {limit} {what} that it may have. Past that, new ones are refused.");
        finding("limit-filling", what, problem, format!("Remove unused ones with `apogee {noun} delete`."))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_are_reported_from_four_fifths_of_their_limit() {
        let subjects = |offset_count| {
            let mut catalog = Catalog::default();
            catalog.offset_count = offset_count;
            Vec::from_iter(check(&catalog).into_iter().map(|found| found.subject))
        };
        assert!(subjects(1_599_999).is_empty());
        assert_eq!(subjects(1_600_000), ["committed offsets"]);
    }
}
