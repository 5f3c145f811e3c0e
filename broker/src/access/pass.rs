//! Who a connection has proved to be. What that allows is looked up anew whenever the register has changed.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use apogee_common::access::{AuditEntry, Caller, Kind, Outcome, Owner, Role, TOKEN_PREFIX, TOO_MANY_LOGINS};
use apogee_common::net::Origin;
use apogee_common::record::{Content, Record};
use apogee_common::remoting::SigningKey;
use apogee_common::remoting::extensions::BODY_WITHHELD;
use apogee_common::{LogPosition, Timestamp, record};

use super::book::{Account, Book, Way};
use super::meter::Meter;
use super::{Gate, May, Need};
use crate::copy::rewrite;
use crate::{Broker, Error};

/// A poll waits this long for its quota, so that a client that asks again at once does not spin.
const MAX_PACE: Duration = Duration::from_millis(500);
const WRONG: &str = "the user or the password is wrong, or the user is disabled";
const NO_CREDENTIALS: &str =
    "this broker needs a user and a password, as an access key and a secret key or by SASL";

/// The default is the broker's own, which nothing is refused and nothing is counted against.
#[derive(Clone, Default)]
pub struct Pass(Option<Arc<Holder>>);

#[derive(Clone)]
struct Holder {
    gate: Arc<Gate>,
    origin: Origin,
    edition: u64,
    book: Arc<Book>,
    account: Option<Arc<Account>>,
}

impl Gate {
    /// For a connection that has not logged in.
    pub fn pass(self: &Arc<Self>, origin: Origin) -> Pass {
        self.refresh();
        let (edition, book) = self.book();
        Pass(Some(Arc::new(Holder { gate: self.clone(), origin, edition, book, account: None })))
    }
}

impl Holder {
    fn is_current(&self) -> bool {
        self.gate.edition.load(Ordering::Acquire) == self.edition
    }

    /// It stays logged in only for as long as the password is the one that it proved.
    fn renewed(&self) -> Self {
        let (edition, book) = self.gate.book();
        let still = |old: &Arc<Account>| {
            book.accounts.get(&old.login).filter(|new| new.password == old.password).cloned()
        };
        Self { edition, account: self.account.as_ref().and_then(still), book: book.clone(), ..self.clone() }
    }

    fn account(&self) -> Option<&Account> {
        self.account.as_deref().filter(|it| it.expires_at.is_none_or(|at| Timestamp::now() < at))
    }

    fn allows(&self, need: Need<'_>) -> bool {
        let (config, account) = (&self.gate.config, self.account());
        let (may, kind, name) = match (need, account.map(|it| it.user.role)) {
            _ if self.origin.is_member => return true,
            (Need::Node, _) => return false,
            _ if !config.authenticates => return true,
            (_, None) => return false,
            (_, Some(Role::Admin)) | (Need::User, _) => return true,
            (Need::Admin, _) => return false,
            (_, Some(Role::User)) if !config.authorizes => return true,
            (Need::On(may, kind, name), _) => (may, kind, name),
            (Need::OnCluster(may), _) => (may, Kind::Cluster, &*self.gate.cluster),
        };
        account.is_some_and(|it| {
            may.is_given(&it.user.rules, it.user.role == Role::Operator, kind, name, self.origin.address.ip())
        })
    }

    /// Each with whose it is. `name` is a topic's for what is sent, and a group's for what is delivered.
    fn meters<'a>(&'a self, way: Way, name: &'a str) -> impl Iterator<Item = (Owner, &'a str, &'a Meter)> {
        let owner = if matches!(way, Way::Sent) { Owner::Topic } else { Owner::Group };
        let owners =
            [(owner, name)].into_iter().chain(self.account.as_ref().map(|it| (Owner::User, &*it.name)));
        owners.filter_map(move |(owner, name)| Some((owner, name, self.book.meter(owner, name, way)?)))
    }

    fn audit(&self, user: &str, what: impl Display, outcome: Outcome, reason: impl Display) {
        let user = if user.is_empty() && self.origin.is_member && self.gate.secret().is_some() {
            "(node)"
        } else {
            user
        };
        let (at, address) = (Timestamp::now(), self.origin.address.ip());
        let [user, what, reason] = [user.into(), what.to_string(), reason.to_string()];
        self.gate.unlogged.add(AuditEntry { at, count: 1, user, address, what, outcome, reason });
    }
}

impl Pass {
    fn with<T>(&self, look: impl FnOnce(&Holder) -> T) -> Option<T> {
        self.0
            .as_deref()
            .map(|holder| if holder.is_current() { look(holder) } else { look(&holder.renewed()) })
    }

    /// Changes nothing but what the next checks cost. A connection calls it before each request.
    pub fn renew(&mut self) {
        if let Some(holder) = self.0.as_mut().filter(|holder| !holder.is_current()) {
            *holder = holder.renewed().into();
        }
    }

    /// Whether credentials count. If not they are ignored, since some clients send empty ones.
    pub fn needs_login(&self) -> bool {
        self.0.as_ref().is_some_and(|holder| holder.gate.config.authenticates && !holder.origin.is_member)
    }

    /// For a request that names nobody, on a connection whose others have.
    pub fn log_out(&mut self) {
        if let Some(holder) = self.0.as_mut().filter(|holder| holder.account.is_some()) {
            Arc::make_mut(holder).account = None;
        }
    }

    /// `proves` says whether the request was signed with the key of that user or token.
    pub fn log_in_signed(&mut self, login: &str, proves: impl Fn(&SigningKey) -> bool) -> Result<(), Error> {
        self.log_in(login, |account| proves(&account.key))
    }

    pub fn log_in_plainly(&mut self, login: &str, password: &str) -> Result<(), Error> {
        self.log_in(login, |account| account.has_password(password))
    }

    pub(super) fn log_in(&mut self, login: &str, proves: impl Fn(&Account) -> bool) -> Result<(), Error> {
        self.renew();
        let Some(holder) = &mut self.0 else { return Ok(()) };
        // A connection that has proved itself is not shut out by another's failures.
        if holder.account().is_some_and(|account| account.login == login && proves(account)) {
            return Ok(());
        }
        holder.gate.refresh();
        let mut next = Holder { account: None, ..holder.renewed() };
        next.account = next.book.accounts.get(login).cloned();
        let (gate, address, known) = (next.gate.clone(), next.origin.address.ip(), next.account.clone());
        let known_login = known.as_ref().map_or("", |account| &account.login);
        let outcome = match next.account() {
            _ if next.book.accounts.is_empty() => Err(Error::NoUsers),
            _ if gate.is_shut(address, login) => Err(Error::Unauthenticated(TOO_MANY_LOGINS)),
            Some(account) if proves(account) => Ok(()),
            _ => {
                // An application that has yet to get the new password must not shut out its neighbours who have it.
                if !next.book.retired.get(login).is_some_and(|old| proves(old)) {
                    gate.note_failure(address, login);
                }
                Err(Error::Unauthenticated(WRONG))
            }
        };
        if let Err(error) = &outcome {
            next.account = None;
            // A name that is not known may be a password, typed in the wrong place.
            let what = if known_login.starts_with(TOKEN_PREFIX) { "log in with a token" } else { "log in" };
            next.audit(known.as_ref().map_or("", |account| &account.name), what, Outcome::Refused, error);
        }
        *holder = next.into();
        outcome
    }

    pub(super) fn salt(&self, login: &str) -> [u8; 32] {
        self.0.as_ref().and_then(|holder| Some(holder.gate.secret()?.salt(login))).unwrap_or_default()
    }

    /// Empty for anyone but a user.
    pub fn user(&self) -> String {
        self.with(|holder| holder.account().map(|account| account.name.clone())).flatten().unwrap_or_default()
    }

    pub fn caller(&self) -> Caller {
        let user = self.with(|holder| holder.account().map(|it| (it.name.clone(), it.user.role))).flatten();
        Caller { user, views_cluster: self.allows(May::VIEW.cluster()) }
    }

    /// For leaving things out of an answer. It is not audited.
    pub fn allows(&self, need: Need<'_>) -> bool {
        self.with(|holder| holder.allows(need)).unwrap_or(true)
    }

    /// Whether it allows all that a client can ask.
    pub fn allows_all(&self) -> bool {
        self.allows(Need::Admin)
    }

    /// A refusal is audited.
    pub fn check(&self, need: Need<'_>) -> Result<(), Error> {
        if self.allows(need) { Ok(()) } else { Err(self.refuse(need)) }
    }

    /// `what` completes "may not".
    fn refuse(&self, what: impl Display) -> Error {
        let (user, is_stranger) = (self.user(), !self.allows(Need::User));
        let reason = if is_stranger { NO_CREDENTIALS } else { "no rule allows it, or one denies it" };
        self.with(|holder| holder.audit(&user, &what, Outcome::Refused, reason));
        match user.is_empty() {
            _ if is_stranger => Error::Unauthenticated(reason),
            true => Error::NotAllowed(format!("a client may not {what}")),
            false => Error::NotAllowed(format!(
                "the user `{user}` may not {what}; an admin can allow that with `apogee acl`"
            )),
        }
    }

    /// Audits an administrative change that was allowed, and why it failed if it did.
    pub fn record(&self, what: impl Display, failure: Option<&str>) {
        let outcome = failure.map_or(Outcome::Done, |_| Outcome::Failed);
        self.with(|holder| holder.audit(&self.user(), what, outcome, failure.unwrap_or_default()));
    }

    /// Of each classic record: all of it for a subscriber, all but its body for a viewer, and otherwise nothing.
    pub fn screened(&self, records: &[u8]) -> Vec<u8> {
        let (mut rest, mut out) = (records, Vec::new());
        while let (whole, Ok(Record { content, placement })) = (rest, Record::decode(&mut rest)) {
            if self.allows(May::SUBSCRIBE.topic(content.topic)) {
                out.extend_from_slice(&whole[..whole.len() - rest.len()]);
            } else if self.allows(May::VIEW.topic(content.topic)) {
                let system_flag = content.system_flag & !record::system_flag::COMPRESSED;
                let (bare, mark) =
                    (Content { body: &[], system_flag, ..content }, [(BODY_WITHHELD, &b"true"[..])]);
                // Properties that are full to the brim make way for the mark.
                let marked =
                    rewrite(bare, &mark).or_else(|_| rewrite(Content { properties: &[], ..bare }, &mark));
                let start = out.len();
                out.extend_from_slice(marked.expect("the mark alone fits").as_payload().bytes);
                record::patch(&mut out[start..], &placement);
            }
        }
        out
    }

    fn metered<T: Default>(&self, look: impl FnOnce(&Holder, Duration) -> T) -> T {
        self.with(|holder| holder.book.has_quotas.then(|| look(holder, holder.gate.now())))
            .flatten()
            .unwrap_or_default()
    }

    /// The quota that will be in debt the longest.
    fn debt(&self, way: Way, name: &str) -> Result<(), Error> {
        let longest = self.metered(|holder, now| {
            let debts = holder.meters(way, name).map(|(owner, name, meter)| (meter.debt(now), owner, name));
            let (wait, owner, name) = debts.filter(|(wait, ..)| !wait.is_zero()).max()?;
            Some(Error::Throttled { owner, name: name.into(), wait })
        });
        longest.map_or(Ok(()), Err)
    }

    fn owed(&self, way: Way, name: &str) -> Duration {
        match self.debt(way, name) {
            Err(Error::Throttled { wait, .. }) => wait,
            _ => Duration::ZERO,
        }
    }

    fn spend(&self, way: Way, name: &str, amounts: impl Fn() -> (u64, usize)) -> Duration {
        self.metered(|holder, now| {
            let spend = |(.., meter): (_, _, &Meter)| {
                let (messages, bytes) = amounts();
                meter.spend(messages, bytes as u64, now);
                meter.debt(now)
            };
            holder.meters(way, name).map(spend).max().unwrap_or_default()
        })
    }

    pub(crate) fn check_send(&self, topic: &str) -> Result<(), Error> {
        self.check(May::PUBLISH.topic(topic))?;
        self.debt(Way::Sent, topic)
    }

    /// How long the topic's quota or the user's will be in debt.
    pub(crate) fn owed_for_sending(&self, topic: &str) -> Duration {
        self.owed(Way::Sent, topic)
    }

    pub(crate) fn owed_for_fetching(&self) -> Duration {
        self.owed(Way::Delivered, "")
    }

    /// Returns how long the sender should now pause.
    pub(crate) fn spend_sent(&self, topic: &str, messages: u64, bytes: usize) -> Duration {
        self.spend(Way::Sent, topic, || (messages, bytes))
    }

    /// A Kafka fetch names no group.
    pub(crate) fn spend_fetched(&self, messages: u64, bytes: usize) -> Duration {
        self.spend(Way::Delivered, "", || (messages, bytes))
    }

    /// Runs a poll within the quotas of its user and its group. What it has found is withheld if its rights have been taken
    /// away meanwhile.
    pub async fn poll<T, F: Future<Output = Result<T, Error>>>(
        &self,
        group: &str,
        topic: &str,
        records_of: fn(&T) -> &[u8],
        poll: impl FnOnce() -> F,
    ) -> Result<T, Error> {
        if let Err(Error::Throttled { wait, .. }) = self.debt(Way::Delivered, group) {
            Box::pin(tokio::time::sleep(wait.min(MAX_PACE))).await;
            // It overlooks a little that others have run up meanwhile, or only one of those who wait would get through.
            if wait.max(self.owed(Way::Delivered, group)) > MAX_PACE {
                self.debt(Way::Delivered, group)?;
            }
        }
        let found = poll().await?;
        self.check_reading(group, topic)?;
        self.spend_records(group, records_of(&found));
        Ok(found)
    }

    /// Runs a lookup within its user's quota.
    pub async fn look_up<T, E: From<Error>>(
        &self,
        records_of: fn(&T) -> &[u8],
        lookup: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.debt(Way::Delivered, "")?;
        lookup.await.inspect(|found| self.spend_records("", records_of(found)))
    }

    fn spend_records(&self, group: &str, records: &[u8]) {
        self.spend(Way::Delivered, group, || {
            let mut rest = records;
            (std::iter::from_fn(|| Record::decode(&mut rest).ok()).count() as u64, records.len())
        });
    }

    /// The group that tools read as needs no rule, since it keeps nothing.
    pub fn check_reading(&self, group: &str, topic: &str) -> Result<(), Error> {
        self.check(May::SUBSCRIBE.topic(topic))?;
        if group == apogee_common::names::TOOLS_GROUP {
            Ok(())
        } else {
            self.check(May::SUBSCRIBE.group(group))
        }
    }
}

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pass").field(&self.user()).finish()
    }
}

impl Broker {
    /// For a request that names a message by its position alone. The refusal is the same whether or not one is there.
    pub async fn check_message(&self, pass: &Pass, may: May, position: LogPosition) -> Result<(), Error> {
        pass.check(Need::User)?;
        let found = self.find_by_position(position, ([0; 4], 0).into()).await?.unwrap_or_default();
        match Record::decode(&mut &found[..]).map(|record| pass.allows(may.topic(record.content.topic))) {
            Ok(true) => Ok(()),
            // Whoever may view it all can be told that there is none.
            Err(_) if pass.allows(May::VIEW.cluster()) => Err(Error::NotThere(position)),
            _ => Err(pass.refuse(format_args!("do that to a message at position {position}"))),
        }
    }
}
