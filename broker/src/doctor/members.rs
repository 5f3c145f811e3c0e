//! What is wrong among a group's members.

use std::collections::{BTreeMap, BTreeSet};

use apogee_common::remoting::extensions::Finding;

use super::{finding, listed, shell_word};
use crate::filter::shown;
use crate::members::{Presence, Roll, STRICT};
use crate::{Config, Error, Member};

/// What a finding names before it says how many more there are.
const MAX_STANCES: usize = 8;
const MAX_CLIENTS: usize = 50;
const MAX_TOPICS: usize = 8;

pub(super) fn check(group: &str, roll: &Roll, config: &Config) -> impl Iterator<Item = Finding> {
    [
        disagreement(group, roll),
        shared_ids(group, roll),
        refused(group, roll),
        bad_filter(group, roll, config),
    ]
    .into_iter()
    .flatten()
}

/// The members, by their stance.
pub(super) fn camps(roll: &Roll) -> BTreeMap<Option<u64>, Vec<&Member>> {
    let mut camps = BTreeMap::<_, Vec<_>>::new();
    roll.present.iter().for_each(|present| camps.entry(present.stance).or_default().push(&*present.member));
    camps
}

pub(super) fn disagreement(group: &str, roll: &Roll) -> Option<Finding> {
    let camps: Vec<_> = camps(roll).into_values().collect();
    if camps.len() < 2 {
        return None;
    }
    let speakers: Vec<_> = camps.iter().map(|camp| camp[0]).take(MAX_STANCES).collect();
    let mut views: Vec<_> = (camps.iter().zip(&speakers))
        .map(|(camp, speaker)| format!("{}: {}", client_ids(camp.iter().copied()), asked(speaker, &speakers)))
        .collect();
    views.sort();
    views.extend((camps.len() > MAX_STANCES).then(|| format!("And {} more", camps.len() - MAX_STANCES)));
    Some(finding(
        "subscriptions-differ",
        group,
        format!(
            "Its members share out the queues but ask for different messages, so some are skipped or left \
             unread. {}.",
            views.join(". ")
        ),
        format!(
            "Finish the deploy, or give each kind of consumer a group of its own. To refuse newcomers that \
             disagree, run `apogee group update {} --attribute {STRICT}=true`.",
            shell_word(group)
        ),
    ))
}

/// A client has one connection for its heartbeats and pulls, and never returns to one that it has replaced.
/// So two connections are two clients once each has been used since the other joined.
fn shared_ids(group: &str, roll: &Roll) -> Option<Finding> {
    let mut by_id = BTreeMap::<_, Vec<&Presence>>::new();
    // Broadcast members share out nothing by id, and Java gives all those on one host the same.
    for present in roll.present.iter().filter(|present| !present.member.is_broadcast) {
        by_id.entry(&present.member.client_id).or_default().push(present);
    }
    let shared = by_id.into_iter().filter_map(|(id, mut namesakes)| {
        let newest = namesakes.iter().map(|present| present.joined_at).max()?;
        namesakes.retain(|present| present.active_at >= newest);
        let addresses = namesakes.iter().map(|present| present.member.address.to_string());
        (namesakes.len() > 1)
            .then(|| format!("`{}` is in use from {}", shown(id), listed(addresses, MAX_STANCES)))
    });
    let shared: Vec<_> = shared.take(MAX_CLIENTS).collect();
    (!shared.is_empty()).then(|| {
        finding(
            "client-id-shared",
            group,
            format!(
                "Live clients have one id, so they take the same queues and each message is handled twice. \
                 {}.",
                shared.join(". ")
            ),
            "Give each process an instance name of its own: `setInstanceName` or `-Drocketmq.client.name` \
             in Java, `WithInstance` in Go.",
        )
    })
}

fn refused(group: &str, roll: &Roll) -> Option<Finding> {
    let (newcomer, member) = (roll.refused.first()?, &roll.present.first()?.member);
    Some(finding(
        "member-refused",
        group,
        format!(
            "It has {STRICT}=true, and keeps out {}: {}.",
            client_ids(roll.refused.iter().map(|member| &**member)),
            contrast(newcomer, member)
        ),
        strict_fix(group),
    ))
}

/// What a strict group tells a newcomer that disagrees with `member`.
pub(crate) fn refusal(group: &str, newcomer: &Member, member: &Member) -> Error {
    Error::Forbidden(format!(
        "the group `{group}` has {STRICT}=true, and {}. {}",
        contrast(newcomer, member),
        strict_fix(group)
    ))
}

fn strict_fix(group: &str) -> String {
    format!(
        "Subscribe as the members do, stop them first, or run `apogee group update {} --remove-attribute \
         {STRICT}`.",
        shell_word(group)
    )
}

fn bad_filter(group: &str, roll: &Roll, config: &Config) -> Option<Finding> {
    let fault = |member: &Member| {
        member.subscriptions.iter().find_map(|(topic, asked)| {
            let error = asked.filter.clone().and_then(|filter| filter.check(config)).err()?;
            Some(format!("`{}`, by `{}`: {error}", shown(topic), shown(&asked.expression)))
        })
    };
    let mut faulty =
        roll.present.iter().filter_map(|present| Some((&*present.member, fault(&present.member)?)));
    let (first, reason) = faulty.next()?;
    let others = faulty.filter(|(_, other)| *other == reason).map(|(member, _)| member);
    Some(finding(
        "filter-refused",
        group,
        format!("Every pull of {} is refused from {reason}.", client_ids([first].into_iter().chain(others))),
        "Correct the filter, and restart those consumers.",
    ))
}

fn client_ids<'a>(members: impl Iterator<Item = &'a Member>) -> String {
    let ids: BTreeSet<_> = members.map(|member| &*member.client_id).collect();
    listed(ids.into_iter().map(|id| format!("`{}`", shown(id))), MAX_CLIENTS)
}

fn contrast(newcomer: &Member, member: &Member) -> String {
    let both = [newcomer, member];
    let [wants, has] = both.map(|it| format!("`{}` asks for {}", shown(&it.client_id), asked(it, &both)));
    format!("{wants}, but the member {has}")
}

/// What `member` asks for, beginning with the topics on which some of `all` differ from it.
fn asked(member: &Member, all: &[&Member]) -> String {
    let mut topics: Vec<_> = member.topics().collect();
    topics.sort_by_cached_key(|(topic, own)| {
        all.iter().all(|other| other.subscriptions.get(*topic).is_some_and(|it| it.meaning == own.meaning))
    });
    let topics = topics.into_iter().map(|(topic, asked)| {
        let expression = if asked.expression.is_empty() { "*" } else { &asked.expression };
        format!("{} ({})", shown(topic), shown(expression))
    });
    let topics = if topics.len() == 0 { "no topic".into() } else { listed(topics, MAX_TOPICS) };
    if member.is_broadcast { format!("{topics}, by broadcast") } else { topics }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use apogee_common::QueueId;
    use tokio::sync::mpsc;

    use super::*;
    use crate::members::Members;
    use crate::members::tests::member;
    use crate::{QueueName, Subscription};

    fn findings(members: &Members) -> Vec<Finding> {
        check("g", &members.roll("g"), &Config::default()).collect()
    }

    fn among(all: impl IntoIterator<Item = Member>) -> Vec<Finding> {
        let mut members = Members::default();
        for (session, member) in (1..).zip(all) {
            members.join("g", session, member, mpsc::channel(1).0, Instant::now());
        }
        findings(&members)
    }

    fn also(mut member: Member, topic: &str, language: &str, expression: &str) -> Member {
        member.subscriptions.insert(topic.into(), Subscription::new(language.into(), expression.into(), 1));
        member
    }

    #[test]
    fn spelling_versions_and_the_retry_topic_are_no_disagreement() {
        let alice =
            also(also(member("alice", "paid||sent", 1), "all", "", ""), "sql", "SQL92", "a>1 and b='x'");
        let bob = also(
            also(member("bob", " sent || paid ", 2), "all", "TAG", "*"),
            "sql",
            "SQL92",
            "(a > 1) AND b = 'x'",
        );
        assert_eq!(among([also(alice, "%RETRY%g", "TAG", "*"), bob]), []);
        let sql = |id, expression| also(member(id, "*", 1), "sql", "SQL92", expression);
        assert_eq!(among([sql("alice", "a > 1"), sql("bob", "b > 1")]).len(), 1);
    }

    #[test]
    fn broadcast_members_may_differ_from_each_other_but_not_be_mixed_with_others() {
        let broadcast = |id, tag| Member { is_broadcast: true, ..member(id, tag, 1) };
        assert_eq!(among([broadcast("alice", "paid"), broadcast("bob", "sent")]), []);
        let found = among([broadcast("alice", "paid"), member("bob", "paid", 1)]);
        assert!(
            found[0].problem.ends_with("`alice`: orders (paid), by broadcast. `bob`: orders (paid)."),
            "{found:?}"
        );
    }

    #[test]
    fn a_crowd_is_cut_short_and_the_topic_in_dispute_is_still_named() {
        let crowd = (0..1000).map(|number| {
            let member =
                member(&format!("client-{number}"), if number % 2 == 0 { "paid" } else { "sent" }, 1);
            (0..20).fold(member, |member, topic| also(member, &format!("a-{topic}"), "TAG", "*"))
        });
        let problem = &among(crowd)[0].problem;
        assert!(
            problem.contains("and 450 more: orders (sent), a-0 (*)") && problem.len() < 2500,
            "{problem}"
        );
    }

    #[test]
    fn a_reconnect_is_one_client_until_the_old_connection_is_used_again() {
        let (mut members, start) = (Members::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for (session, seconds) in [(1, 0), (1, 30), (2, 31), (2, 61), (2, 91)] {
            members.join("g", session, member("alice", "*", 1), mpsc::channel(1).0, at(seconds));
            assert_eq!(findings(&members), []);
        }
        members.note_pull(QueueName { group: "g", topic: "orders", queue: QueueId(0) }, 1, at(92)).unwrap();
        assert_eq!(findings(&members)[0].check, "client-id-shared");
    }
}
