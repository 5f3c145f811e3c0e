//! Reads a topic's queues as one list, in either direction. It leaves no trace on a broker.
//!
//! Invariant: the cursor has, for each queue, the offset up to which everything has been returned or filtered out.
//! So paging neither misses nor repeats a message, wherever a limit of time or size ends a page.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use apogee_client::admin::internal::{Set, Sieve};
use apogee_client::{Queue, StoredMessage};
use axum::Json;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::App;
use super::extract::{Path, Query};
use super::message::Message;
use super::values::{self, Exact, Missing, SCAN_LIMIT, Time, TopicPath};
use crate::meter::Meter;
use crate::problem::{Problem, Result};

/// A cursor of more would not fit in a proxy's limit on a URL.
const MAX_QUEUES: usize = 256;
const MAX_CONCURRENT_READS: usize = 16;
const MAX_STRIDE: usize = 512;

pub fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(read_messages))
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
enum Order {
    #[default]
    Oldest,
    Newest,
    /// Oldest first, from the end, and so only what comes from now on.
    Tail,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Reading {
    /// Only this set's queues.
    set: Option<String>,
    /// Only the queue with this number.
    queue: Option<u32>,
    /// Which come first. `tail` is as `oldest`, but begins at the end.
    #[param(inline)]
    order: Option<Order>,
    /// Begin with this offset. It needs a single queue.
    offset: Option<Exact>,
    /// Begin at this time.
    time: Option<Time>,
    /// Only these tags, as in `paid || shipped`.
    tag: Option<String>,
    /// Only what meets this SQL92 condition.
    sql: Option<String>,
    /// Only those whose body or keys contain this text.
    contains: Option<String>,
    /// Cuts each body to this many bytes.
    max_body_bytes: Option<usize>,
    /// The `next_cursor` of the page before. Keep the other parameters as they were.
    cursor: Option<String>,
    #[param(minimum = 1, maximum = 500, default = 50)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
struct Messages {
    /// Each queue's are in order. A page can be short, or empty, before the end.
    items: Vec<Message>,
    /// At the end it still serves, to get what has come since.
    next_cursor: String,
    at_end: bool,
    missing: Vec<Missing>,
}

/// By set and queue.
type Cursor = BTreeMap<String, BTreeMap<u32, u64>>;

struct Reader<'a> {
    topic: &'a str,
    asked: &'a Reading,
    sieve: Sieve,
    is_backward: bool,
    /// For each queue.
    max_bytes: usize,
    meter: &'a Meter,
}

struct Lane<'a> {
    set: &'a Set,
    queue: Queue,
    /// The offsets that have not been fetched.
    unread: Range<u64>,
    /// In the order in which they are to be returned.
    fetched: VecDeque<Message>,
    /// How many to fetch next. It grows, for a filter that finds little.
    stride: usize,
}

impl Lane<'_> {
    fn is_dry(&self) -> bool {
        self.fetched.is_empty() && !self.unread.is_empty()
    }
}

impl Reader<'_> {
    fn wants(&self, message: &StoredMessage) -> bool {
        self.asked.contains.as_ref().is_none_or(|text| {
            message.keys().any(|key| key.contains(text))
                || memchr::memmem::find(message.body(), text.as_bytes()).is_some()
        })
    }

    fn place(&self, lane: &Lane<'_>) -> u64 {
        let next = lane.fetched.front().map(|message| message.offset.0);
        if self.is_backward {
            next.map_or(lane.unread.end, |offset| offset + 1)
        } else {
            next.unwrap_or(lane.unread.start)
        }
    }

    async fn lane<'a>(
        &self,
        set: &'a Set,
        queue: Queue,
        bounds: Range<u64>,
        resumed: Option<u64>,
        stride: usize,
    ) -> Result<Lane<'a>> {
        // Backwards, the offset or the millisecond that was asked for is the last to be included.
        let past = u64::from(self.is_backward);
        let at = match (resumed, self.asked.offset, self.asked.time) {
            // Past the end, it is a place in a topic that has been deleted and made again.
            (Some(at), ..) if at > bounds.end && !self.is_backward => bounds.start,
            (Some(at), ..) => at,
            // Its set was missing.
            _ if self.asked.cursor.is_some() && self.asked.order == Some(Order::Tail) => bounds.end,
            (_, Some(Exact(offset)), _) if offset > bounds.end && !self.is_backward => {
                let end = bounds.end;
                return Err(Problem::invalid(format_args!(
                    "the offset {offset} is past the queue's end, {end}"
                )));
            }
            (_, Some(offset), _) => offset.0 + past,
            (.., Some(time)) => {
                set.offset_at(self.topic, &queue, time.system() + Duration::from_millis(past)).await?
            }
            _ if self.asked.order.unwrap_or_default() == Order::Oldest => bounds.start,
            _ => bounds.end,
        };
        let unread = if self.is_backward {
            bounds.start..at.min(bounds.end)
        } else {
            at.max(bounds.start)..bounds.end
        };
        Ok(Lane { set, queue, unread, fetched: VecDeque::new(), stride })
    }

    /// A queue can only be read forwards, so backwards this takes a whole window, and keeps the newest of it.
    async fn fetch(&self, lane: &mut Lane<'_>) -> Result<()> {
        let Range { start, end } = lane.unread;
        let from = if self.is_backward { end.saturating_sub(lane.stride as u64).max(start) } else { start };
        let (mut next, mut kept_from, mut bytes) = (from, from, 0);
        loop {
            let count = lane.stride.min((end - next) as usize);
            let (records, after) = lane.set.read(self.topic, &lane.queue, next, count, &self.sieve).await?;
            next = if after > next { after.min(end) } else { end };
            for message in records {
                let message = message?;
                if message.offset() >= end || !self.is_backward && bytes > self.max_bytes {
                    next = next.min(message.offset());
                    break;
                }
                if self.wants(&message) {
                    let message = Message::new(&message, self.asked.max_body_bytes);
                    bytes += message.size();
                    if self.is_backward {
                        lane.fetched.push_front(message)
                    } else {
                        lane.fetched.push_back(message)
                    }
                }
                while self.is_backward && bytes > self.max_bytes && lane.fetched.len() > 1 {
                    let oldest = lane.fetched.pop_back().expect("there are several");
                    (bytes, kept_from) = (bytes - oldest.size(), oldest.offset.0 + 1);
                }
            }
            if !self.is_backward || next >= end {
                break;
            }
        }
        lane.unread = if self.is_backward { start..kept_from } else { next..end };
        lane.stride = (lane.stride * 4).min(MAX_STRIDE);
        Ok(())
    }

    /// Takes the next of all the queues, by the time of storing, until the page is full.
    async fn merge(&self, lanes: &mut [Lane<'_>], limit: usize) -> Result<Vec<Message>> {
        let (began, mut page, mut bytes) = (Instant::now(), Vec::new(), 0);
        let mut may_fetch = true;
        while page.len() < limit && self.meter.has_room_after(bytes) {
            let dry: Vec<_> = lanes
                .iter_mut()
                .filter(|lane| may_fetch && lane.is_dry())
                .take(MAX_CONCURRENT_READS)
                .map(|lane| self.fetch(lane))
                .collect();
            if !dry.is_empty() {
                try_join_all(dry).await?;
                let held: usize = lanes.iter().flat_map(|lane| &lane.fetched).map(Message::size).sum();
                may_fetch = began.elapsed() < SCAN_LIMIT && self.meter.has_room_after(held / 2);
                continue;
            }
            drop(dry);
            let ready = lanes.iter_mut().map(|lane| &mut lane.fetched).filter(|fetched| !fetched.is_empty());
            let age = |fetched: &&mut VecDeque<Message>| (fetched[0].stored_at, fetched[0].position.0);
            let next = if self.is_backward { ready.max_by_key(age) } else { ready.min_by_key(age) };
            let Some(message) = next.and_then(VecDeque::pop_front) else { break };
            bytes += message.size();
            page.push(message);
        }
        self.meter.count_page(bytes);
        Ok(page)
    }
}

fn check_queue_count(topic: &str, count: usize, asked: &Reading) -> Result<()> {
    match count {
        0 => Err(Problem::not_found(format_args!("`{topic}` has no such queue"))),
        2.. if asked.offset.is_some() => Err(Problem::invalid(
            "an offset belongs to one queue; name its `queue`, and its `set` if there are several",
        )),
        1..=MAX_QUEUES => Ok(()),
        _ => Err(Problem::invalid(format_args!(
            "{count} queues cannot be read at once, only {MAX_QUEUES}; name a `set` or a `queue`"
        ))),
    }
}

/// Read a queue from an offset, or all of a topic's queues as one list
#[utoipa::path(get, path = "/topics/{topic}/messages", tag = "messages", params(TopicPath, Reading), responses((status = 200, description = "A page", body = Messages)))]
async fn read_messages(
    app: App,
    Path(TopicPath { topic }): Path<TopicPath>,
    Query(asked): Query<Reading>,
) -> Result<Json<Messages>> {
    let limit = values::limit(asked.limit)?;
    let mut cursor = values::from_cursor::<Cursor>(asked.cursor.as_deref())?.unwrap_or_default();
    values::at_most_one("`offset` and `time`", [asked.offset.map(drop), asked.time.map(drop)])?;
    let sieve = values::at_most_one(
        "`tag` and `sql`",
        [asked.tag.as_deref().map(Sieve::tags), asked.sql.as_deref().map(Sieve::sql)],
    )?;
    let view = app.view().await?;
    asked.set.as_deref().map(|set| view.set(set)).transpose()?;
    let mut queues = view.call(view.admin.queues(&topic)).await?;
    queues.retain(|it| {
        asked.set.as_ref().is_none_or(|set| set == it.queue.set())
            && asked.queue.is_none_or(|id| id == it.queue.id())
    });
    if asked.set.is_none() && (asked.offset.is_some() || queues.is_empty()) {
        view.whole("it is not known which queue is meant; name its `set`")?;
    }
    check_queue_count(&topic, queues.len(), &asked)?;
    let reader = Reader {
        topic: &topic,
        asked: &asked,
        sieve: sieve.unwrap_or(Sieve::tags("*")),
        is_backward: asked.order == Some(Order::Newest),
        max_bytes: app.meter.page_bytes() / queues.len(),
        meter: &app.meter,
    };
    let (stride, mut opening) = (limit.min(2 * limit / queues.len() + 1), Vec::new());
    for bounds in queues {
        // A queue that has been added since is read from its start.
        let resumed =
            cursor.get(bounds.queue.set()).map(|queues| queues.get(&bounds.queue.id()).copied().unwrap_or(0));
        opening.push(reader.lane(
            view.set(bounds.queue.set())?,
            bounds.queue,
            bounds.first..bounds.end,
            resumed,
            stride,
        ));
    }
    let mut lanes = try_join_all(opening).await?;
    let items = reader.merge(&mut lanes, limit).await?;
    for lane in &lanes {
        cursor.entry(lane.set.name().into()).or_default().insert(lane.queue.id(), reader.place(lane));
    }
    let at_end = lanes.iter().all(|lane| lane.fetched.is_empty() && lane.unread.is_empty());
    Ok(Json(Messages { items, next_cursor: values::to_cursor(&cursor), at_end, missing: view.missing() }))
}
