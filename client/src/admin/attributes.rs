//! A change to the attributes of a topic or a group, which travels as `+name=value` and `-name`.

use std::collections::BTreeMap;

use apogee_common::catalog::Attributes;

use super::Intent;
use crate::{Error, Result};

/// `None` removes the attribute.
#[derive(Debug, Default)]
pub(super) struct Patch(pub BTreeMap<String, Option<String>>);

impl Patch {
    /// The entries to send. What is created has to be given `current` too. Removing what is not there is left
    /// out, as Apache RocketMQ refuses it.
    pub fn entries(&self, current: &Attributes, intent: Intent) -> Result<Attributes> {
        let is_plain = |text: &str| !text.is_empty() && !text.contains([',', '=']);
        let inherited =
            current.iter().filter(|(name, _)| intent == Intent::Create && !self.0.contains_key(*name));
        let mut entries: Attributes =
            inherited.map(|(name, value)| (format!("+{name}"), value.clone())).collect();
        for (name, value) in &self.0 {
            if !is_plain(name) || !value.as_deref().is_none_or(is_plain) {
                return Err(Error::invalid(format_args!(
                    "the attribute {name:?} cannot be sent; its name and value must not be empty or hold `,` or `=`"
                )));
            }
            match value {
                Some(value) => entries.insert(format!("+{name}"), value.clone()),
                None if intent == Intent::Update && current.contains_key(name) => {
                    entries.insert(format!("-{name}"), String::new())
                }
                None => None,
            };
        }
        Ok(entries)
    }

    pub fn text(&self, current: &Attributes, intent: Intent) -> Result<String> {
        let entries = self.entries(current, intent)?.into_iter();
        let entries =
            entries.map(|(name, value)| if value.is_empty() { name } else { format!("{name}={value}") });
        Ok(entries.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_removes_only_what_is_there_and_cannot_smuggle_an_entry() {
        let current = Attributes::from([("old".into(), "1".into())]);
        let mut patch =
            Patch([("new".into(), Some("2".into())), ("old".into(), None), ("gone".into(), None)].into());
        assert_eq!(patch.text(&current, Intent::Update).unwrap(), "+new=2,-old");
        assert_eq!(patch.text(&current, Intent::Create).unwrap(), "+new=2");
        patch.0.insert("new".into(), Some("2,-other".into()));
        assert!(matches!(patch.text(&current, Intent::Update), Err(Error::Invalid { .. })));
    }
}
