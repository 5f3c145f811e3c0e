//! Requests that settle a message or list those that wait: ends of transactions, recalls and send-backs.

use std::time::Duration;

use apogee_broker::{Backoff, Broker, Claim, Delay, Error, Listing, Pass, Resolution, SendBack};
use apogee_common::recall::RecallHandle;
use apogee_common::record::system_flag;
use apogee_common::remoting::{FieldError, Header};
use apogee_common::{LogPosition, Timestamp};

use super::dispatch::{Answer, Client, success};

pub(super) async fn end_transaction(broker: &Broker, pass: &Pass, header: &Header) -> Answer {
    let resolution = match header.required("commitOrRollback")? {
        system_flag::COMMITTED => Resolution::Commit,
        system_flag::ROLLED_BACK => Resolution::Rollback,
        // The producer does not know yet.
        0 => return Ok(success()),
        other => return Err(FieldError::invalid("commitOrRollback", &other.to_string()).into()),
    };
    let claim = Claim {
        pass,
        group: header.text("producerGroup")?,
        ids: ["msgId", "transactionId"].map(|key| header.get(key)),
    };
    let position = LogPosition(header.required("commitLogOffset")?);
    let end = broker.end_transaction(position, claim, resolution, Timestamp::now()).await?;
    if !header.envelope.is_one_way() {
        broker.committed(end).await?;
    }
    Ok(success())
}

pub(super) async fn recall(broker: &Broker, header: &Header) -> Answer {
    let handle = RecallHandle::parse_for(header.text("recallHandle")?, header.get("topic"))
        .map_err(|reason| Error::CannotRecall(reason.into()))?;
    broker.recall(&handle, Timestamp::now()).await?;
    Ok(success().field("msgId", handle.unique_id))
}

pub(super) async fn cancel_by_key(broker: &Broker, header: &Header) -> Answer {
    let cancelled =
        broker.cancel_by_key(header.text("topic")?, header.text("key")?, Timestamp::now()).await?;
    Ok(success().field("cancelled", cancelled))
}

pub(super) fn backoff(header: &Header) -> Result<Backoff, FieldError> {
    Ok(match (header.optional::<i64>("delayLevel")?.unwrap_or(0), header.optional("delayMs")?) {
        (..0, _) => Backoff::GiveUp,
        (_, Some(ms)) => Backoff::After(Delay::For(Duration::from_millis(ms))),
        (0, None) => Backoff::AsTheGroupSays,
        (level, None) => Backoff::After(Delay::Level(level as u64)),
    })
}

pub(super) async fn send_back(client: &Client, header: &Header) -> Answer {
    let back = SendBack {
        group: header.text("group")?,
        position: LogPosition(header.required("offset")?),
        id: header.get("originMsgId"),
        backoff: backoff(header)?,
        max_retries: header.optional("maxReconsumeTimes")?,
        attempts: header.optional("attempts")?.unwrap_or(0),
        error: header.get("error").unwrap_or(""),
        store_host: client.store_host,
    };
    client.session.broker().send_back(back, Timestamp::now()).await?;
    Ok(success())
}

pub(super) async fn list_held(client: &Client, pass: &Pass, header: &Header) -> Answer {
    let listing = Listing {
        kind: header.required("kind")?,
        owner: header.get("owner"),
        key: header.get("key"),
        cursor: header.optional("cursor")?,
        max_messages: header.optional("maxNum")?.unwrap_or(usize::MAX),
        store_host: client.store_host,
    };
    let page = client.session.broker().list_held(pass, listing, Timestamp::now()).await?;
    let after_each: Vec<_> = page.after_each.iter().map(ToString::to_string).collect();
    let mut reply = success().field("cursors", after_each.join(",")).body(page.records);
    if let Some(cursor) = page.cursor {
        reply = reply.field("cursor", cursor);
    }
    Ok(if listing.key.is_none() { reply.field("total", page.total) } else { reply })
}

pub(super) async fn settle_held(broker: &Broker, header: &Header) -> Answer {
    broker
        .settle_held(LogPosition(header.required("offset")?), header.required("action")?, Timestamp::now())
        .await?;
    Ok(success())
}
