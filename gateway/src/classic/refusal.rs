//! The response code for each way that a request can fail.

use std::fmt::Display;

use apogee_broker::{Denial, Denied, Error};
use apogee_common::Malformed;
use apogee_common::net::Share;
use apogee_common::remoting::{Command, Envelope, FieldError, Language, request, response};

/// The protocol version of its first release.
const ROCKETMQ_5: i32 = 413;

pub(super) struct Refusal {
    pub code: i32,
    pub reason: String,
}

impl Refusal {
    pub fn new(code: i32, reason: impl Display) -> Self {
        Self { code, reason: reason.to_string() }
    }

    pub fn invalid(reason: impl Display) -> Self {
        Self::new(response::INVALID_PARAMETER, reason)
    }

    pub fn into_command(self) -> Command {
        Command::response(self.code).remark(self.reason)
    }
}

/// Refuses messages that the budget has no room for, if they were only read and can be asked for again.
pub(super) fn within_budget(reply: Command, request: Envelope, share: &Share) -> Command {
    use request::{FIND, LIST_HELD, QUERY_BY_KEY, QUERY_BY_POSITION};
    let is_read = super::consume::is_pull(request.code)
        || matches!(request.code, FIND | LIST_HELD | QUERY_BY_KEY | QUERY_BY_POSITION);
    if is_read && !share.may_deliver(reply.body.len()) {
        return Refusal::new(response::BUSY, Share::SPENT).into_command();
    }
    reply
}

/// What a client is told of a reply. Some would take a refusal for something else.
pub(super) enum Telling {
    Reply(Command),
    Nothing,
    HangUp,
}

impl Telling {
    pub fn of(reply: Command, request: Envelope) -> Self {
        match (request.code, reply.code()) {
            // Java 4.9 and C++ take any error here for "no offset", and would skip their backlog.
            (request::READ_OFFSET, response::BUSY | response::UNAVAILABLE) => Self::HangUp,
            (request::READ_OFFSET, response::NO_PERMISSION) if request.version < ROCKETMQ_5 => Self::HangUp,
            _ if request.is_one_way() => Self::Nothing,
            // Go takes any reply to a send-back for success, and would drop the message. After none it retries.
            (request::SEND_BACK, code) if code != response::SUCCESS && request.language == Language::GO => {
                Self::Nothing
            }
            // Only pulls know this code. After "busy", a producer tries another broker or tells its application.
            (code, response::FLOW_CONTROL)
                if !super::consume::is_pull(code) && request.language != Language::RUST =>
            {
                let code =
                    if super::consume::is_poll(code) { response::TOO_MANY_POPS } else { response::BUSY };
                Self::Reply(Command::response(code).remark(reply.header.remark).answering(request))
            }
            _ => Self::Reply(reply.answering(request)),
        }
    }
}

impl From<&Error> for Refusal {
    fn from(error: &Error) -> Self {
        let code = match error {
            Error::Name(_)
            | Error::NoQueue { .. }
            | Error::Invalid(_)
            | Error::BadInvisibility(..)
            | Error::Limit { .. }
            | Error::AtLimit { .. } => response::INVALID_PARAMETER,
            Error::NoTopic(_) => response::NO_TOPIC,
            Error::NoGroup(_) => response::NO_GROUP,
            Error::Forbidden(_) | Error::NotAllowed(_) | Error::Unauthenticated(_) => response::NO_PERMISSION,
            Error::Throttled { .. } => response::FLOW_CONTROL,
            Error::TooLarge { .. } | Error::BadMessage(_) | Error::WrongType { .. } => {
                response::ILLEGAL_MESSAGE
            }
            Error::NotHeld(_) | Error::NotThere(_) => response::NOT_FOUND,
            Error::StaleHandle => response::NO_MESSAGE,
            Error::InFlight(..) => response::TOO_MANY_POPS,
            Error::Settled(_) => response::SETTLED_OTHERWISE,
            Error::CannotRecall(_) => response::CANNOT_RECALL,
            Error::BadFilter(_) => response::BAD_FILTER,
            Error::NoSubscription { .. } => response::NO_SUBSCRIPTION,
            Error::StaleSubscription(_) => response::STALE_SUBSCRIPTION,
            // Every client tries a send again, on another broker, after this code. Not all do after "busy".
            Error::Write(_) | Error::NoUsers => response::UNAVAILABLE,
            Error::Unrouted | Error::Unreadable(_) | Error::NoRequester { .. } | Error::NoConsumer { .. } => {
                response::SYSTEM_ERROR
            }
        };
        Self::new(code, error)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::from(&error)
    }
}

impl From<Denied> for Refusal {
    fn from(Denied { why, text }: Denied) -> Self {
        let code = match why {
            Denial::NoUser => response::NOT_FOUND,
            Denial::UserExists => response::EXISTS,
            why if why.is_outage() => response::UNAVAILABLE,
            _ => response::INVALID_PARAMETER,
        };
        Self::new(code, text)
    }
}

impl From<FieldError> for Refusal {
    fn from(error: FieldError) -> Self {
        Self::invalid(error)
    }
}

impl From<Malformed> for Refusal {
    fn from(error: Malformed) -> Self {
        Self::invalid(error)
    }
}
