//! A consumer's answer to a request, which the broker hands to the producer that waits for it.

use apogee_common::message_id::unique_id;
use apogee_common::remoting::request;
use apogee_common::{names, properties};

use super::Delivery;
use crate::producer::{DEFAULT_GROUP, send_request};
use crate::{Error, Message, Result};

impl Delivery {
    /// Whether its producer waits for a [reply](Self::reply), or did.
    pub fn is_request(&self) -> bool {
        self.property(properties::REPLY_TO).is_some()
    }

    /// Answers a [request](crate::Producer::request), from Rust or from Java. It does not acknowledge it.
    ///
    /// A reply is tried once. It fails if the requester is no longer connected, and is lost if that has stopped
    /// waiting, so a failed reply is seldom a reason to retry the request.
    pub async fn reply(&self, message: impl Into<Message>) -> Result<()> {
        let asked = [properties::REPLY_TO, properties::CORRELATION_ID, properties::CLUSTER];
        let [Some(requester), Some(id), Some(cluster)] = asked.map(|name| self.property(name)) else {
            return Err(Error::invalid(
                "the message is no request, so nobody waits for a reply; see `is_request`",
            ));
        };
        let message = message.into();
        if message.is_timer() {
            return Err(Error::invalid("a reply cannot be delayed; leave the delay out"));
        }
        let message = (message.mark(properties::MESSAGE_TYPE, "reply"))
            .mark(properties::REPLY_TO, requester)
            .mark(properties::CORRELATION_ID, id);
        let encoded = message.encode_properties(unique_id().as_str())?;
        let reply = send_request(request::REPLY_SHORT, DEFAULT_GROUP, &names::reply_topic(cluster), 0, 0);
        let reply = reply.field("i", String::from_utf8_lossy(&encoded)).body(message.body);
        // The broker that took the request is the one that is sure to know the requester.
        let reader = self.reader();
        reader.subscription.brokers.ask(&reader.address(), reply).await.map(drop)
    }
}
