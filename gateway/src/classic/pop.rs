//! Pops and their outcomes, and the assignment that tells a Java consumer to pop.
//!
//! Java builds each handle from the reply's fields, and the one called `reviveQid` carries our ticket.

use std::time::Duration;

use apogee_broker::{Broker, Error, Handle, Nack, Pass, Pop, Receipts, Subscription};
use apogee_common::catalog::Permission;
use apogee_common::cluster::DEFAULT_LISTENER;
use apogee_common::net::Share;
use apogee_common::remoting::{Command, FieldError, Header, json, request, response};
use apogee_common::{QueueId, QueueOffset, Timestamp};
use serde::Deserialize;
use serde_json::json;

use super::consume::unless_negative;
use super::dispatch::{Answer, Client, success};
use super::refusal::Refusal;
use super::settle::backoff;

pub(super) async fn pop(client: &Client, pass: &Pass, header: &Header) -> Answer {
    let [language, expression] = ["expType", "exp"].map(|key| header.get(key).unwrap_or("").to_owned());
    let invisible_ms = header.required("invisibleTime")?;
    let pop = Pop {
        group: header.text("consumerGroup")?,
        topic: header.text("topic")?,
        queue: header.required::<i32>("queueId")?.try_into().ok().map(QueueId),
        subscription: Subscription::new(language, expression, 0),
        max_messages: client.share.reply_messages(header.required("maxMsgNums")?),
        invisible: Duration::from_millis(invisible_ms),
        is_renewed: header.is_true("autoRenew"),
        wait: Duration::from_millis(unless_negative(header, "pollTime")?.unwrap_or(0)),
        starts_at_first: header.optional::<i32>("initMode")? == Some(0),
        with_retries: header.envelope.code == request::RECEIVE,
        is_ordered: header.is_true("order"),
        store_host: client.store_host,
    };
    let popped = client.session.pop_for(pass, &pop).await?;
    if !client.share.may_deliver(popped.records.len()) {
        let of = Receipts { group: pop.group, topic: pop.topic };
        Box::pin(client.session.broker().release(of, &popped.handles, false)).await;
        return Err(Refusal::new(response::BUSY, Share::SPENT));
    }
    let ticket = popped.handles.first().map(|handle| handle.ticket);
    let reply =
        Command::response(if ticket.is_some() { response::SUCCESS } else { response::NOTHING_POPPED });
    Ok(with_lease(reply, invisible_ms, ticket.unwrap_or(0)).field("restNum", 0).body(popped.records))
}

fn with_lease(reply: Command, invisible_ms: u64, ticket: u32) -> Command {
    reply.field("popTime", Timestamp::now()).field("invisibleTime", invisible_ms).field("reviveQid", ticket)
}

fn delivery(header: &Header) -> Result<(Receipts<'_>, Handle), FieldError> {
    let info = header.text("extraInfo")?;
    let ticket = info.split(' ').nth(3).and_then(|ticket| ticket.parse().ok());
    let handle = Handle {
        is_retry: false,
        queue: QueueId(header.required("queueId")?),
        offset: QueueOffset(header.required("offset")?),
        ticket: ticket.ok_or_else(|| FieldError::invalid("extraInfo", info))?,
    };
    Ok((Receipts { group: header.text("consumerGroup")?, topic: header.text("topic")? }, handle))
}

pub(super) async fn ack(broker: &Broker, header: &Header) -> Answer {
    let (of, handle) = delivery(header)?;
    broker.ack(of, &[handle]).await?.into_iter().collect::<Result<(), Error>>()?;
    Ok(success())
}

pub(super) async fn change_invisible(broker: &Broker, header: &Header) -> Answer {
    let ((of, handle), ms) = (delivery(header)?, header.required("invisibleTime")?);
    broker.hide(of, handle, Duration::from_millis(ms), !header.is_true("suspend"), Timestamp::now()).await?;
    Ok(with_lease(success(), ms, handle.ticket))
}

pub(super) async fn nack(client: &Client, header: &Header) -> Answer {
    let (of, handle) = delivery(header)?;
    let nack = Nack {
        backoff: backoff(header)?,
        error: header.get("error").unwrap_or(""),
        store_host: client.store_host,
    };
    client.session.broker().nack(of, handle, nack, Timestamp::now()).await?;
    Ok(success())
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Asking {
    pub topic: String,
    pub consumer_group: String,
    client_id: String,
    strategy_name: String,
    message_model: String,
    mode: String,
}

pub(super) async fn set_mode(broker: &Broker, body: &[u8]) -> Answer {
    let Asking { topic, consumer_group, mode, .. } = json::from_slice(body)?;
    if !["POP", "PULL"].contains(&&*mode) {
        return Err(FieldError::invalid("mode", &mode).into());
    }
    broker.set_pops(&consumer_group, &topic, mode == "POP").await?;
    Ok(success())
}

/// A client asks any one broker, about the queues of all.
pub(super) async fn assignment(client: &Client, body: &[u8]) -> Answer {
    let (broker, asking): (_, Asking) = (client.session.broker(), json::from_slice(body)?);
    let is_broadcast = asking.message_model == "BROADCASTING";
    let pops = !is_broadcast && broker.pops(&asking.consumer_group, &asking.topic).await?;
    let route = client.gateway.atlas.route(DEFAULT_LISTENER, &asking.topic).await;
    let route = route.map_err(|error| Refusal::new(response::UNAVAILABLE, error))?.unwrap_or_default();
    let sets = route.queue_datas.iter().filter(|set| set.perm.allows(Permission::READ));
    let ids = |count: u32| if pops { -1..0 } else { 0..count as i32 };
    let mut queues: Vec<_> =
        sets.flat_map(|set| ids(set.read_queue_nums).map(|id| (&set.broker_name, id))).collect();
    if !pops && !is_broadcast {
        let members = broker.puller_ids(&asking.consumer_group);
        let rank = members.iter().position(|id| *id == asking.client_id);
        let rank = rank.ok_or_else(|| {
            Refusal::new(response::SYSTEM_ERROR, "the client is no member of the group yet")
        })?;
        queues = share(&asking.strategy_name, queues, rank, members.len())?;
    }
    let assigned = |(set, id): (&String, i32)| {
        let queue = json!({ "topic": asking.topic, "brokerName": set, "queueId": id });
        json!({ "messageQueue": queue, "mode": if pops { "POP" } else { "PULL" } })
    };
    Ok(success()
        .json(&json!({ "messageQueueAssignments": Vec::from_iter(queues.into_iter().map(assigned)) })))
}

/// As clients that share out the queues themselves do, so that a group can have both kinds.
fn share<T>(strategy: &str, queues: Vec<T>, rank: usize, members: usize) -> Result<Vec<T>, Refusal> {
    let (each, rest) = (queues.len() / members, queues.len() % members);
    match strategy {
        "AVG" => Ok(queues
            .into_iter()
            .skip(rank * each + rank.min(rest))
            .take(each + usize::from(rank < rest))
            .collect()),
        "AVG_BY_CIRCLE" => Ok(queues.into_iter().skip(rank).step_by(members).collect()),
        _ => Err(Refusal::invalid("a broker shares out queues only by the strategies AVG and AVG_BY_CIRCLE")),
    }
}
