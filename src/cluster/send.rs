//! `apogee send`.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use apogee_client::{Message, Producer, Receipt, Verdict};
use bytes::Bytes;
use futures_util::future::Either;
use futures_util::stream::{self, FuturesOrdered, LocalBoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use serde_json::json;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};

use super::{Cluster, spinner, values};
use crate::output::{self, Output};

/// No frame could carry a longer line.
const MAX_LINE_BYTES: usize = 16 << 20;
const READ_BYTES: usize = 256 << 10;
/// Sends whose outcome has not been reported yet.
const MAX_PENDING: usize = 16_384;
/// Failures past this many are only counted.
const MAX_FAILURES_SHOWN: u64 = 10;
const DEFAULT_PRODUCER_GROUP: &str = "apogee-cli";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("timer"))]
pub struct Args {
    /// The topic. It is created if it does not exist
    topic: String,
    /// One message each. With none, each line of standard input is one
    #[arg(value_name = "BODY")]
    bodies: Vec<OsString>,
    /// The tag that consumers filter by
    #[arg(short, long)]
    tag: Option<String>,
    /// A key to look the messages up by. The first picks the queue, and so keeps their order for consumers that pull
    #[arg(short, long = "key", value_name = "KEY")]
    keys: Vec<String>,
    /// A property of each message
    #[arg(short, long = "property", value_name = "NAME=VALUE", value_parser = values::parse_pair)]
    properties: Vec<(String, String)>,
    /// Deliver them after this long, as in 30s
    #[arg(long, value_name = "DURATION", group = "timer", value_parser = apogee_common::parse_duration)]
    delay: Option<Duration>,
    /// Deliver them at this UTC time, as in 2026-01-31T09:30:00Z
    #[arg(long, value_name = "TIME", group = "timer", value_parser = values::parse_utc)]
    at: Option<SystemTime>,
    /// Deliver them after one of the broker's delay levels: by default from 1 (1s) to 18 (2h)
    #[arg(long, value_name = "N", group = "timer", value_parser = clap::value_parser!(u32).range(1..))]
    delay_level: Option<u32>,
    /// Send each as a half message, and then do this with it
    #[arg(long, value_name = "OUTCOME")]
    transaction: Option<Outcome>,
    /// The producer group that the broker asks about a pending half message [default: apogee-cli]
    #[arg(long, value_name = "GROUP", requires = "transaction")]
    producer_group: Option<String>,
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Outcome {
    /// Leave it to the producer group, or to `apogee transaction`
    Pending,
    /// Publish it
    Commit,
    /// Drop it
    Rollback,
}

/// Bodies, each with its number among the arguments or the lines.
type Bodies = LocalBoxStream<'static, Result<(u64, Bytes)>>;

pub async fn run(mut args: Args, output: Output) -> Result<()> {
    let mut producer = args.cluster.connect().await?.producer(&args.topic);
    if args.transaction.is_some() {
        let group = args.producer_group.as_deref().unwrap_or(DEFAULT_PRODUCER_GROUP);
        producer = producer.checker(group, async |_| Verdict::Unknown);
    }
    let producer = producer.await?;
    let from_stdin = args.bodies.is_empty();
    let (unit, bodies) = if from_stdin {
        ("line", lines())
    } else {
        let bodies =
            std::mem::take(&mut args.bodies).into_iter().map(|body| body.into_encoded_bytes().into());
        ("message", stream::iter((1..).zip(bodies).map(Ok)).boxed_local())
    };
    let is_typed = from_stdin && std::io::stdin().is_terminal();
    if is_typed {
        eprintln!("Type one message a line, then Ctrl-D.");
    }
    let progress = (!is_typed && !output.json).then(|| spinner("{spinner} {human_pos} sent, {per_sec}"));
    let (mut sent, mut failed, mut rows) = (0, 0, Vec::new());
    let last = send_all(&producer, &args, bodies, |number, outcome| {
        match outcome {
            Ok(receipt) if output.json => print_json(&args, &receipt).map(|()| sent += 1)?,
            Ok(receipt) => {
                sent += 1;
                progress.iter().for_each(|progress| progress.inc(1));
                if !from_stdin {
                    let last = match args.last_column() {
                        Column::Offset => receipt.offset().map_or("-".into(), |offset| offset.to_string()),
                        Column::OffsetId => receipt.offset_id().into(),
                        Column::RecallHandle => receipt.recall_handle().unwrap_or("-").into(),
                    };
                    rows.push([receipt.id().into(), receipt.queue().to_string(), last]);
                }
            }
            Err(error) => {
                failed += 1;
                if failed <= MAX_FAILURES_SHOWN {
                    eprintln!("{unit} {number}: {error}");
                }
            }
        }
        Ok(())
    });
    let last = last.await;
    drop(progress);
    if !rows.is_empty() {
        let last = match args.last_column() {
            Column::Offset => "OFFSET",
            Column::OffsetId => "OFFSET ID",
            Column::RecallHandle => "RECALL HANDLE",
        };
        // A reader that has left must not hide a failed send.
        output::line(output::table(["ID", "QUEUE", last], rows))
            .or_else(|e| (failed > 0).then_some(()).ok_or(e))?;
    }
    let summary = format!("{} to {}", output::count(sent, "message"), args.topic);
    let last = last.with_context(|| format!("stopped after sending {summary}"))?;
    if failed > 0 {
        bail!("{failed} failed; sent {summary}, and nothing after {unit} {last}");
    }
    if from_stdin && !output.json { output::line(format_args!("Sent {summary}.")) } else { Ok(()) }
}

/// Sends without waiting, and reports each outcome in order. After a failure it takes no more bodies, but
/// sees through those under way. Returns the number of the last one that it took.
async fn send_all(
    producer: &Producer,
    args: &Args,
    mut bodies: Bodies,
    mut report: impl FnMut(u64, apogee_client::Result<Receipt>) -> Result<()>,
) -> Result<u64> {
    let (mut pending, mut is_reading, mut last) = (FuturesOrdered::new(), true, Ok(0));
    // A transaction takes its place at its commit, so only one at a time keeps a key's order.
    let max_pending = if args.transaction.is_some() { 1 } else { MAX_PENDING };
    loop {
        let next = async {
            producer.ready().await;
            bodies.next().await
        };
        tokio::select! {
            biased;
            Some((number, outcome)) = pending.next() => {
                is_reading &= Result::is_ok(&outcome);
                report(number, outcome)?;
            }
            body = next, if is_reading && pending.len() < max_pending => match body {
                Some(Ok((number, body))) => {
                    last = Ok(number);
                    let sending = match args.transaction {
                        Some(outcome) => Either::Left(transact(producer, args.message(body), outcome)),
                        None => Either::Right(producer.send(args.message(body))),
                    };
                    pending.push_back(sending.map(move |outcome| (number, outcome)));
                }
                Some(Err(error)) => (is_reading, last) = (false, Err(error)),
                None => is_reading = false,
            },
            else => return last,
        }
    }
}

async fn transact(producer: &Producer, message: Message, outcome: Outcome) -> apogee_client::Result<Receipt> {
    let transaction = producer.transaction(message).await?;
    let receipt = transaction.receipt().clone();
    match outcome {
        Outcome::Pending => drop(transaction),
        Outcome::Commit => transaction.commit().await?,
        Outcome::Rollback => transaction.rollback().await?,
    }
    Ok(receipt)
}

/// A timer or a half message gets its offset only later, so something else names it.
enum Column {
    Offset,
    OffsetId,
    RecallHandle,
}

impl Args {
    fn last_column(&self) -> Column {
        if self.transaction.is_some() {
            Column::OffsetId
        } else if self.delay.is_some() || self.at.is_some() || self.delay_level.is_some() {
            Column::RecallHandle
        } else {
            Column::Offset
        }
    }

    fn message(&self, body: Bytes) -> Message {
        let message = self.tag.iter().fold(Message::new(body), Message::tag);
        let message = self.keys.iter().fold(message, Message::key);
        let message = self.delay.into_iter().fold(message, Message::delay);
        let message = self.at.into_iter().fold(message, Message::deliver_at);
        let message = self.delay_level.into_iter().fold(message, Message::delay_level);
        self.properties.iter().fold(message, |message, (name, value)| message.property(name, value))
    }
}

fn print_json(args: &Args, receipt: &Receipt) -> Result<()> {
    let line = json!({
        "id": receipt.id(),
        "offset_id": receipt.offset_id(),
        "topic": args.topic,
        "set": receipt.queue().set(),
        "queue": receipt.queue().id(),
        "offset": receipt.offset(),
        "recall_handle": receipt.recall_handle(),
    });
    // Flattened to text: with input left unsent, a closed pipe is a failure here.
    output::line(line).map_err(|error| anyhow!("{error}"))
}

/// The lines of standard input that are not empty, without their endings or a byte order mark.
fn lines() -> Bodies {
    let codec = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_LINE_BYTES);
    let numbered = FramedRead::with_capacity(tokio::io::stdin(), codec, READ_BYTES).zip(stream::iter(1..));
    let bodies = numbered.map(|(line, number)| {
        let line =
            line.with_context(|| format!("cannot read line {number}, or it is over {MAX_LINE_BYTES} bytes"))?;
        let mut body = line.strip_suffix(b"\r").unwrap_or(&line);
        if number == 1 {
            if body.starts_with(b"\xFF\xFE") || body.starts_with(b"\xFE\xFF") {
                bail!("the input is UTF-16; convert it with `iconv -f utf-16 -t utf-8`");
            }
            body = body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(body);
        }
        Ok((number, line.slice_ref(body)))
    });
    bodies.try_filter(|(_, body)| std::future::ready(!body.is_empty())).boxed_local()
}
