//! SQL92 filters: conditions on a message's properties. `docs/filters.md` has the language.
//!
//! Invariant: only the nesting that the parser limits makes a tree deeper. A chain of ANDs or ORs is one
//! node, so nothing that walks a tree, or drops it, can overflow the stack.

mod parse;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};

use apogee_common::properties;

/// Longer text is no number, so that comparing it again and again stays cheap.
const MAX_NUMBER_BYTES: usize = 64;

#[derive(Debug, Hash)]
pub(crate) struct Condition {
    root: Expr,
    /// A slot for each property that it names, so that a message's properties are read once.
    slots: BTreeMap<Box<[u8]>, Slot>,
}

type Slot = usize;

#[derive(Clone, Debug, Hash)]
enum Expr {
    Null,
    Truth(bool),
    Number(Number),
    Text(Box<[u8]>),
    Property(Slot),
    Not(Box<Expr>),
    All(Vec<Expr>),
    Any(Vec<Expr>),
    Equal(Box<[Expr; 2]>),
    Less(Box<[Expr; 2]>),
    In(Slot, BTreeSet<Box<[u8]>>),
    /// Negated, it is still false for a missing property, so it cannot be a [`Expr::Not`].
    Has {
        property: Slot,
        part: Box<[u8]>,
        place: Place,
        is_negated: bool,
    },
}

#[derive(Clone, Copy, Debug, Hash)]
enum Place {
    Start,
    End,
    Anywhere,
}

#[derive(Clone, Copy, Debug)]
enum Number {
    Whole(i64),
    Real(f64),
}

/// `Null` is both a missing property and a truth that is unknown.
#[derive(Clone, Copy)]
enum Value<'a> {
    Null,
    Truth(bool),
    Number(Number),
    Text(&'a [u8]),
}

impl Condition {
    pub fn holds_for(&self, encoded_properties: &[u8]) -> bool {
        let mut values = vec![None; self.slots.len()];
        for (name, value) in properties::iter(encoded_properties) {
            if let Some(slot) = self.slots.get(name) {
                values[*slot] = Some(value);
            }
        }
        self.root.truth(&values) == Some(true)
    }
}

impl Expr {
    fn value<'a>(&'a self, properties: &[Option<&'a [u8]>]) -> Value<'a> {
        match self {
            Self::Number(number) => Value::Number(*number),
            Self::Text(text) => Value::Text(text),
            Self::Property(slot) => properties[*slot].map_or(Value::Null, Value::Text),
            _ => self.truth(properties).map_or(Value::Null, Value::Truth),
        }
    }

    /// `None` is unknown.
    fn truth(&self, properties: &[Option<&[u8]>]) -> Option<bool> {
        let chain = |terms: &[Self], decisive: bool| {
            let mut outcome = Some(!decisive);
            for term in terms {
                match term.truth(properties) {
                    Some(truth) if truth == decisive => return Some(decisive),
                    Some(_) => {}
                    None => outcome = None,
                }
            }
            outcome
        };
        match self {
            Self::Null | Self::Number(_) | Self::Text(_) | Self::Property(_) => None,
            Self::Truth(truth) => Some(*truth),
            Self::Not(inner) => inner.truth(properties).map(|truth| !truth),
            Self::All(terms) => chain(terms, false),
            Self::Any(terms) => chain(terms, true),
            Self::Equal(sides) => sides[0].value(properties).equals(sides[1].value(properties)),
            Self::Less(sides) => {
                sides[0].value(properties).order(sides[1].value(properties)).map(Ordering::is_lt)
            }
            Self::In(slot, choices) => properties[*slot].map(|text| choices.contains(text)),
            Self::Has { property, part, place, is_negated } => {
                let has = |text: &[u8]| match place {
                    Place::Start => text.starts_with(part),
                    Place::End => text.ends_with(part),
                    Place::Anywhere => memchr::memmem::find(text, part).is_some(),
                };
                Some(!part.is_empty() && properties[*property].is_some_and(|text| has(text) != *is_negated))
            }
        }
    }
}

impl Value<'_> {
    fn equals(self, other: Self) -> Option<bool> {
        match (self, other) {
            // Lopsided, as in RocketMQ, where `IS NULL` is this with nothing on the right.
            (Self::Null, Self::Null) => Some(true),
            (Self::Null, _) => None,
            (_, Self::Null) => Some(false),
            (Self::Text(left), Self::Text(right)) => Some(left == right),
            (Self::Truth(left), Self::Truth(right)) => Some(left == right),
            (Self::Truth(truth), Self::Text(text)) | (Self::Text(text), Self::Truth(truth)) => {
                Some(text.eq_ignore_ascii_case(b"true") == truth)
            }
            (Self::Truth(_), _) | (_, Self::Truth(_)) => Some(false),
            _ => self.order(other).map(Ordering::is_eq),
        }
    }

    fn order(self, other: Self) -> Option<Ordering> {
        let number = |value| match value {
            Self::Number(number) => Some(number),
            Self::Text(text) if text.len() <= MAX_NUMBER_BYTES => Number::parse(str::from_utf8(text).ok()?),
            _ => None,
        };
        number(self)?.order(number(other)?)
    }
}

impl Number {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim_ascii();
        let real = || text.parse().ok().filter(|real: &f64| real.is_finite());
        text.parse().ok().map(Self::Whole).or_else(|| real().map(Self::Real))
    }

    fn real(self) -> f64 {
        match self {
            Self::Whole(whole) => whole as f64,
            Self::Real(real) => real,
        }
    }

    fn order(self, other: Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Whole(left), Self::Whole(right)) => Some(left.cmp(&right)),
            _ => self.real().partial_cmp(&other.real()),
        }
    }
}

impl Hash for Number {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Whole(whole) => (0, whole).hash(state),
            Self::Real(real) => (1, real.to_bits()).hash(state),
        }
    }
}
