//! The words of access control: users, rules, quotas and the audit trail, as tools and brokers exchange them.
//!
//! Rules, quotas and audit entries are in the log too, so they are frozen: variants are only ever added, at the end.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Timestamp, names};

const MAX_NAME_BYTES: usize = 128;
const MAX_PATTERN_BYTES: usize = 256;
/// A token is this, its id, a dot and its secret. As a user's name and password, it is split at the dot.
pub const TOKEN_PREFIX: &str = "apg~";
/// Why a login is refused untried. No protocol has a code for it.
pub const TOO_MANY_LOGINS: &str =
    "too many logins have failed; check the user and the password, and try again in a moment";

/// An enum that is written and read as words, in any letter case.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $word:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$about])* #[serde(rename = $word)] $variant),*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $word),* })
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                $(if text.eq_ignore_ascii_case($word) { return Ok(Self::$variant); })*
                Err(format!("`{text:.64}` is none of {}", [$($word),*].join(", ")))
            }
        }
    };
}

/// A type that is stored and sent as the text that people write.
macro_rules! textual {
    ($($name:ident),*) => {$(
        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }
    )*};
}

words! {
    Role {
        /// May do what its rules allow.
        User = "user",
        /// May also view everything, but for the bodies of messages.
        Operator = "operator",
        /// May do anything, whatever the rules say. No other manages users, rules and quotas.
        Admin = "admin",
    }
}

words! {
    Action {
        Publish = "publish",
        Subscribe = "subscribe",
        /// To see messages without their bodies, and how the cluster stands.
        View = "view",
        /// To create, change, reset and delete, and to settle what is held. It includes viewing.
        Administer = "administer",
    }
}

words! {
    Effect { Allow = "allow", Deny = "deny" }
}

words! {
    Kind { Topic = "topic", Group = "group", Cluster = "cluster" }
}

words! {
    /// What a quota is of.
    Owner {
        /// What it sends, and apart from that what it is delivered.
        User = "user",
        /// What is sent to it.
        Topic = "topic",
        /// What is delivered to it.
        Group = "group",
    }
}

words! {
    Outcome { Done = "done", Failed = "failed", Refused = "refused" }
}

/// `topic:NAME`, `group:NAME` or `cluster:NAME`, where a last `*` stands for any rest. `*` alone is all of them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Resource {
    kind: Option<Kind>,
    name: String,
    is_prefix: bool,
}

/// An address, or a network such as `10.0.0.0/8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Source(IpNet);

textual!(Resource, Source);

impl Resource {
    pub fn covers(&self, kind: Kind, name: &str) -> bool {
        self.kind.is_none_or(|own| own == kind)
            && if self.is_prefix { name.starts_with(&self.name) } else { name == self.name }
    }
}

/// Rules in the log are read through this too, so it can never become stricter.
impl FromStr for Resource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, pattern) = match text.split_once(':') {
            Some((kind, pattern)) if !pattern.is_empty() => (Some(kind.parse()?), pattern),
            None if text == "*" => (None, text),
            _ => {
                return Err(format!(
                    "`{text:.64}` is no resource; write topic:NAME, group:NAME, cluster:* or *"
                ));
            }
        };
        let name = pattern.strip_suffix('*').unwrap_or(pattern);
        if name.len() > MAX_PATTERN_BYTES || name.contains(|found: char| found == '*' || found.is_control()) {
            return Err(format!(
                "a name has at most {MAX_PATTERN_BYTES} bytes, no control characters, and a `*` only at its end"
            ));
        }
        if let Some(group) = names::group_of(name).filter(|_| kind == Some(Kind::Topic)) {
            return Err(format!(
                "retry and dead-letter topics follow their group; write group:{group}{}",
                &pattern[name.len()..]
            ));
        }
        Ok(Self { kind, name: name.into(), is_prefix: name.len() < pattern.len() })
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.map_or(Ok(()), |kind| write!(f, "{kind}:"))?;
        write!(f, "{}{}", self.name, if self.is_prefix { "*" } else { "" })
    }
}

impl Source {
    pub fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed =
            text.parse().or_else(|_| text.parse().map(|address: IpAddr| address.to_canonical().into()));
        parsed
            .map(Self)
            .map_err(|_| format!("`{text:.64}` is neither an IP address nor a network such as 10.0.0.0/8"))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.prefix_len() == self.0.max_prefix_len() { self.0.addr().fmt(f) } else { self.0.fmt(f) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub effect: Effect,
    pub actions: BTreeSet<Action>,
    pub resource: Resource,
    /// With none, it holds from anywhere.
    pub sources: BTreeSet<Source>,
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let actions = Vec::from_iter(self.actions.iter().map(Action::to_string)).join(",");
        write!(f, "{} {actions} on {}", self.effect, self.resource)?;
        let sources = Vec::from_iter(self.sources.iter().map(Source::to_string)).join(",");
        if sources.is_empty() { Ok(()) } else { write!(f, " from {sources}") }
    }
}

/// For each second, on each broker. With neither, it is no quota.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub messages: Option<NonZeroU64>,
    pub bytes: Option<NonZeroU64>,
}

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Password(pub String);

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

impl Password {
    pub const MAX_BYTES: usize = 1024;

    /// SASL cannot carry a zero byte, and a line's end is taken off a file.
    pub fn check(&self) -> Result<(), String> {
        match (1..=Self::MAX_BYTES).contains(&self.0.len()) && !self.0.contains(char::is_control) {
            true => Ok(()),
            false => {
                Err(format!("a password has from 1 to {} bytes, and no control characters", Self::MAX_BYTES))
            }
        }
    }
}

/// Every protocol can carry these: gRPC's header cuts a name at a slash or a comma, and SCRAM escapes `=`.
pub fn check_user(name: &str) -> Result<(), String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._@+".contains(&byte));
    match (1..=MAX_NAME_BYTES).contains(&name.len()) && is_plain && !name.bytes().all(|byte| byte == b'.') {
        true => Ok(()),
        false => Err(format!(
            "a user's name has from 1 to {MAX_NAME_BYTES} ASCII letters, digits, `-`, `.`, `_`, `@` and `+`"
        )),
    }
}

/// The name and the password that a token stands for.
pub fn split_token(token: &str) -> Option<(&str, &str)> {
    token.split_once('.').filter(|(name, _)| name.starts_with(TOKEN_PREFIX))
}

/// The body of `EDIT_ACCESS`, whose answer is an [`Edited`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Edit {
    /// It succeeds again for the same password and role.
    CreateUser {
        user: String,
        password: Password,
        role: Role,
    },
    UpdateUser {
        user: String,
        password: Option<Password>,
        role: Option<Role>,
        is_enabled: Option<bool>,
    },
    /// With its rules, its tokens and its quota.
    DeleteUser {
        user: String,
    },
    /// If it `replaces`, the user's other rules for the same resources go.
    AddRules {
        user: String,
        rules: Vec<Rule>,
        replaces: bool,
    },
    /// Those that have this very resource and this effect. `None` stands for any.
    RemoveRules {
        user: String,
        resource: Option<Resource>,
        effect: Option<Effect>,
    },
    CreateToken {
        user: String,
        label: String,
        expires_at: Option<Timestamp>,
    },
    RevokeToken {
        user: String,
        id: String,
    },
    SetQuota {
        owner: Owner,
        name: String,
        quota: Quota,
    },
}

impl Edit {
    /// The user that it concerns, if any.
    pub fn user(&self) -> Option<&str> {
        match self {
            Self::CreateUser { user, .. }
            | Self::UpdateUser { user, .. }
            | Self::DeleteUser { user }
            | Self::AddRules { user, .. }
            | Self::RemoveRules { user, .. }
            | Self::CreateToken { user, .. }
            | Self::RevokeToken { user, .. }
            | Self::SetQuota { owner: Owner::User, name: user, .. } => Some(user),
            Self::SetQuota { .. } => None,
        }
    }
}

/// For the audit trail.
impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CreateUser { user, role, .. } => write!(f, "create user {user} as {role}"),
            Self::UpdateUser { user, password, role, is_enabled } => {
                let changes = [
                    password.as_ref().map(|_| "new password".into()),
                    role.map(|role| format!("role {role}")),
                    is_enabled.map(|is_so| if is_so { "enabled" } else { "disabled" }.into()),
                ];
                write!(f, "update user {user}: {}", Vec::from_iter(changes.into_iter().flatten()).join(", "))
            }
            Self::DeleteUser { user } => write!(f, "delete user {user}"),
            Self::AddRules { user, rules, replaces } => {
                let rules = Vec::from_iter(rules.iter().map(Rule::to_string)).join("; ");
                write!(f, "{} rules of {user}: {rules}", if *replaces { "replace" } else { "add" })
            }
            Self::RemoveRules { user, resource, effect } => {
                write!(f, "remove rules of {user}")?;
                effect.map_or(Ok(()), |effect| write!(f, " that {effect}"))?;
                resource.as_ref().map_or(Ok(()), |resource| write!(f, " on {resource}"))
            }
            Self::CreateToken { user, label, .. } => write!(f, "create token of {user}: {label}"),
            // Anything else may be a whole token, given by mistake.
            Self::RevokeToken { user, id } if id.len() == 16 => write!(f, "revoke token {id} of {user}"),
            Self::RevokeToken { user, .. } => write!(f, "revoke a token of {user}"),
            Self::SetQuota { owner, name, quota } => {
                let [messages, bytes] = [quota.messages, quota.bytes]
                    .map(|most| most.map_or("any".into(), |most| most.to_string()));
                write!(f, "set quota of {owner} {name}: {messages} messages and {bytes} bytes a second")
            }
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Edited {
    /// False if all was so already.
    pub has_changed: bool,
    /// A new token, which is never told again.
    pub token: Option<Password>,
}

/// The answer to `READ_ACCESS`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    pub users: Vec<UserInfo>,
    pub quotas: Vec<(Owner, String, Quota)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UserInfo {
    pub name: String,
    pub role: Role,
    pub is_enabled: bool,
    pub rules: Vec<Rule>,
    pub tokens: Vec<TokenInfo>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenInfo {
    pub id: String,
    pub label: String,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

/// The answer to `WHO_AM_I`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    /// `None` for a node, and on a broker that has authentication off.
    pub user: Option<(String, Role)>,
    pub views_cluster: bool,
}

/// `AUDIT` answers with these, the newest first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditEntry {
    /// Of the last time.
    pub at: Timestamp,
    /// What is repeated is one entry.
    pub count: u64,
    /// Empty for a stranger.
    pub user: String,
    pub address: IpAddr,
    /// Such as `delete topic orders`.
    pub what: String,
    pub outcome: Outcome,
    /// Unless it was done.
    pub reason: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resource_covers_its_name_or_all_that_begin_with_it() {
        let covers = |text: &str, kind, name| text.parse::<Resource>().unwrap().covers(kind, name);
        assert!(
            covers("Topic:orders", Kind::Topic, "orders")
                && !covers("topic:orders", Kind::Topic, "orders-eu")
        );
        assert!(
            covers("topic:orders*", Kind::Topic, "orders-eu") && !covers("topic:*", Kind::Group, "orders")
        );
        assert!(covers("*", Kind::Cluster, "c") && covers("group:a:b", Kind::Group, "a:b"));
    }

    #[test]
    fn a_rule_that_could_never_hold_is_refused() {
        for bad in ["orders", "topic:", "queue:a", "topic:*-eu", "topic:%DLQ%billing", ""] {
            assert!(bad.parse::<Resource>().is_err(), "{bad}");
        }
        assert!("10.0.0.*".parse::<Source>().is_err());
    }

    #[test]
    fn a_source_is_an_address_or_a_network() {
        let contains = |text: &str| text.parse::<Source>().unwrap().contains([10, 1, 2, 3].into());
        assert_eq!(["10.1.2.3", "10.0.0.0/8", "10.1.2.4", "::/0"].map(contains), [true, true, false, false]);
    }
}
