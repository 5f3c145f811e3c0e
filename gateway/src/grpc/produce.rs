//! What a producer asks: to send, to end a transaction, and to recall a timer.

use std::time::Instant;

use apogee_broker::{Claim, Outgoing, Pass, Resolution, Sends};
use apogee_common::batch::Item;
use apogee_common::cluster::DEFAULT_LISTENER;
use apogee_common::recall::RecallHandle;
use apogee_common::remoting::bodies::MASTER;
use apogee_common::remoting::{Command, MAX_FRAME_BYTES, request, response};
use apogee_common::{LogPosition, Timestamp};

use super::client::Client;
use super::connection::Connection;
use super::message::{encode_properties, plain_body};
use super::status::{Outcome, topic_of};
use super::wire::{
    EndRequest, Message, RecallRequest, SendReply, SendRequest, Sent, Span, Status, TextReply, code,
};
use crate::atlas::Atlas;

const COMMIT: i32 = 1;
const ROLLBACK: i32 = 2;
const MAX_KEPT_BYTES: usize = 16 << 10;

/// Returns its id. `plain_bytes` counts the request's bodies, which are far larger once they are inflated.
fn stage(
    connection: &Connection<'_>,
    pass: &Pass,
    sends: &mut Sends,
    mut message: Message,
    plain_bytes: &mut usize,
) -> Outcome<String> {
    if *plain_bytes > MAX_FRAME_BYTES {
        return Err(Status::new(
            code::TOO_LARGE,
            format_args!("the bodies of one request exceed {MAX_FRAME_BYTES} bytes"),
        ));
    }
    let (broker, system) = (connection.broker, message.system.take().unwrap_or_default());
    let (topic, mut properties) = (topic_of(&message.topic)?, Vec::with_capacity(256));
    let kind = encode_properties(&message, &system, topic, &mut properties)?;
    let limit = broker.config().max_message_bytes;
    let body = plain_body(&message, &system, limit);
    *plain_bytes += body.as_ref().map_or(limit, |body| body.len());
    let body = body?;
    let outgoing = Outgoing {
        kind: Some(kind),
        ..Outgoing::new(
            topic,
            body.len(),
            system.born_at.as_ref().map(Span::ms).map_or_else(Timestamp::now, Timestamp),
            connection.ends.origin.address,
        )
    };
    broker.stage(
        pass,
        sends,
        &outgoing,
        std::iter::once(Ok(Item { flag: 0, body: &body, properties: &properties })),
    )?;
    Ok(system.id)
}

pub(super) async fn send(
    connection: &Connection<'_>,
    client: &Client,
    pass: &Pass,
    request: SendRequest,
) -> Outcome<SendReply> {
    let broker = connection.broker;
    if !broker.has_room() {
        broker.room().await;
    }
    let (began, mut taken, mut plain_bytes) = (Instant::now(), 0, 0);
    let (sequenced, entries) = {
        let sends = &mut *client.sends.lock();
        let staged: Vec<_> = request
            .messages
            .into_iter()
            .map(|message| stage(connection, pass, sends, message, &mut plain_bytes))
            .collect();
        client.session.note_halves(sends);
        let (sequenced, mut outcomes) = (broker.sequence(sends, Timestamp::now()), sends.outcomes());
        let entry = |staged: Outcome<String>| {
            let id = staged.inspect_err(|_| broker.count_refused())?;
            let sent = outcomes.next().expect("it was staged").map_err(Clone::clone)?;
            taken += 1;
            let receipt = sent.first();
            let transaction_id = sent.transaction_id().map(|_| receipt.position.to_string());
            let recall_handle = sent.recall_handle(broker).map(|handle| handle.to_string());
            Ok(Sent {
                status: Status::ok(),
                id,
                transaction_id: transaction_id.unwrap_or_default(),
                offset: receipt.offset.0 as i64,
                recall_handle: recall_handle.unwrap_or_default(),
            })
        };
        let refused = |status| Sent { status: Some(status), ..Sent::default() };
        let entries: Vec<_> =
            staged.into_iter().map(entry).map(|entry| entry.unwrap_or_else(refused)).collect();
        drop(outcomes);
        sends.clear();
        // A connection can have many clients, and what they keep is not counted.
        if sends.capacity() > MAX_KEPT_BYTES {
            sends.shrink();
        }
        (sequenced, entries)
    };
    broker.committed(sequenced.end).await?;
    broker.count_acknowledged(taken, began.elapsed());
    if sequenced.created_topic {
        // The messages are stored whether or not a nameserver is up.
        let _ = Box::pin(broker.publish_routes()).await;
    }
    Ok(SendReply { status: Status::of_all(entries.iter().map(|entry| &entry.status)), entries })
}

pub(super) async fn end(connection: &Connection<'_>, pass: &Pass, request: EndRequest) -> Outcome<()> {
    let resolution = match request.resolution {
        COMMIT => Resolution::Commit,
        ROLLBACK => Resolution::Rollback,
        // The producer does not know yet.
        _ => return Ok(()),
    };
    let position = request.transaction_id.parse().map(LogPosition);
    let position = position
        .map_err(|_| Status::new(code::BAD_TRANSACTION_ID, "this broker gave no such transaction id"))?;
    let claim = Claim { pass, group: topic_of(&request.topic)?, ids: [Some(&request.id), None] };
    let end = connection.broker.end_transaction(position, claim, resolution, Timestamp::now()).await?;
    Ok(connection.broker.committed(end).await?)
}

/// Clients ask this of their access point, whichever set has the timer.
pub(super) async fn recall(connection: &Connection<'_>, request: RecallRequest) -> Outcome<TextReply> {
    let handle = RecallHandle::parse_for(&request.handle, Some(topic_of(&request.topic)?))
        .map_err(|reason| Status::new(code::BAD_REQUEST, reason))?;
    if handle.broker == connection.broker.config().name {
        connection.broker.recall(&handle, Timestamp::now()).await?;
    } else {
        recall_elsewhere(&connection.gateway.atlas, &handle, &request.handle).await?;
    }
    Ok(TextReply { status: Status::ok(), text: handle.unique_id })
}

/// Passes a recall on to the master of the handle's set. `text` is the handle as it came.
async fn recall_elsewhere(atlas: &Atlas, handle: &RecallHandle, text: &str) -> Outcome<()> {
    let away =
        || Status::new(code::UNAVAILABLE, format_args!("the set `{:.255}` does not answer", handle.broker));
    let route = atlas.route(DEFAULT_LISTENER, &handle.topic).await.ok().flatten().ok_or_else(away)?;
    let set = route.broker_datas.iter().find(|set| set.broker_name == handle.broker);
    let master = set.and_then(|set| set.broker_addrs.get(&MASTER)).ok_or_else(away)?;
    let passed_on = Command::request(request::RECALL).field("recallHandle", text);
    let reply = atlas.call(master, passed_on).await.ok_or_else(away)?;
    match reply.code() {
        response::SUCCESS => Ok(()),
        response::UNAVAILABLE => Err(away()),
        _ => Err(Status::new(code::BAD_REQUEST, &reply.header.remark)),
    }
}
