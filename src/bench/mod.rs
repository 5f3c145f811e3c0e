//! `apogee bench`: load for any cluster that speaks the classic protocol, Apache RocketMQ included.
//!
//! It often shares cores with the server, so it has to cost far less: one thread serves every socket,
//! one write carries many frames, and an acknowledged send allocates nothing. It does not use the SDK,
//! which would batch; each message is a request of its own, as it is from the Java client.

mod deliver;
mod link;
mod message;
mod paced;
mod pull;
mod report;
mod send;
mod tally;
mod topic;

use std::time::Duration;

use anyhow::{Result, ensure};
use apogee_common::names;
use bytesize::ByteSize;
use clap::{Parser, value_parser};
use humantime::parse_duration;

use self::message::Bodies;
use self::paced::Pace;
use self::report::Report;
use self::send::Limit;
use self::topic::Topic;
use crate::output::Output;

const DEFAULT_DURATION: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = "With no workload named, it runs `send`. The messages stay in the topic afterwards.")]
pub struct Args {
    #[command(subcommand)]
    workload: Option<Workload>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
struct Options {
    /// Nameserver addresses, separated by commas or semicolons
    #[arg(short, long, global = true, env = "NAMESRV_ADDR", default_value = "127.0.0.1:9876")]
    nameserver: String,
    /// The topic to load. If it is missing, it is created on every broker
    #[arg(short, long, global = true, default_value = "apogee-bench")]
    topic: String,
    /// Queues on each broker [default: 8 for a new topic]
    #[arg(short, long, global = true, value_parser = value_parser!(u32).range(1..=1_000_000))]
    queues: Option<u32>,
    /// Connections to each broker [default: 4, or 1 at a fixed rate]
    #[arg(short, long, global = true, value_parser = value_parser!(u32).range(1..=10_000))]
    connections: Option<u32>,
    /// The size of each body
    #[arg(short, long, global = true, default_value = "1KiB")]
    size: ByteSize,
    /// How long to wait for an answer
    #[arg(long, global = true, default_value = "10s", value_parser = parse_span)]
    timeout: Duration,
}

#[derive(Parser)]
enum Workload {
    /// Send as fast as the brokers acknowledge, or at a fixed rate
    Send {
        /// Unanswered sends on each connection
        #[arg(short, long, default_value_t = 64, value_parser = value_parser!(u32).range(1..=65_536))]
        in_flight: u32,
        /// Send this many messages a second, and time each from when it was due
        #[arg(short, long, conflicts_with = "in_flight", value_parser = value_parser!(u32).range(1..))]
        rate: Option<u32>,
        /// How long to send [default: 5s]
        #[arg(short, long, value_parser = parse_span)]
        duration: Option<Duration>,
        /// Fill the topic: send bodies that add up to this much, such as 2GB
        #[arg(short, long, conflicts_with_all = ["rate", "duration"])]
        bytes: Option<ByteSize>,
    },
    /// Send at a fixed rate, and time each message from when it was due until a consumer has it
    Deliver {
        /// Messages a second
        #[arg(short, long, default_value_t = 10_000, value_parser = value_parser!(u32).range(1..))]
        rate: u32,
        /// How long to send [default: 5s more than --behind]
        #[arg(short, long, value_parser = parse_span)]
        duration: Option<Duration>,
        /// Start the consumer this much later, and report when it catches up
        #[arg(short, long, value_parser = parse_span)]
        behind: Option<Duration>,
    },
    /// Read what `send` left in the topic, 32 messages a request
    Pull {
        /// Read about this many, the newest of each queue [default: all]
        #[arg(short, long, value_parser = value_parser!(u64).range(1..))]
        messages: Option<u64>,
    },
    /// Try every few milliseconds until one send is acknowledged, to time a server's start
    FirstSend,
}

fn parse_span(text: &str) -> Result<Duration> {
    let span = parse_duration(text)?;
    ensure!(
        !span.is_zero() && span <= Duration::from_hours(24 * 365),
        "give more than 0s, and a year at most"
    );
    Ok(span)
}

pub fn run(Args { workload, options }: Args, output: Output) -> Result<()> {
    names::check_topic(&options.topic)?;
    let workload = workload.unwrap_or_else(|| Workload::parse_from(["bench", "send"]));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let report = runtime.block_on(measure(workload, &options))?;
    output.print(&report, || &report)?;
    report.check()
}

async fn measure(workload: Workload, options: &Options) -> Result<Report> {
    let bodies = Bodies::new(options.size)?;
    let connections = |default| options.connections.unwrap_or(default);
    match workload {
        Workload::Send { rate: Some(rate), duration, .. } => {
            let pace = Pace::new(rate, duration.unwrap_or(DEFAULT_DURATION))?;
            paced::run(&Topic::find_or_create(options).await?, &bodies, connections(1), pace).await
        }
        Workload::Send { rate: None, in_flight, duration, bytes } => {
            let limit = match bytes {
                Some(bytes) => Limit::Messages(bytes.0.div_ceil(options.size.0)),
                None => Limit::Time(duration.unwrap_or(DEFAULT_DURATION)),
            };
            send::run(&Topic::find_or_create(options).await?, &bodies, connections(4), in_flight, limit).await
        }
        Workload::Deliver { rate, duration, behind } => {
            let duration = duration.unwrap_or(behind.unwrap_or_default() + DEFAULT_DURATION);
            ensure!(behind < Some(duration), "--behind must be shorter than --duration");
            let pace = Pace::new(rate, duration)?;
            deliver::run(&Topic::find_or_create(options).await?, &bodies, connections(1), pace, behind).await
        }
        Workload::Pull { messages } => {
            pull::run(&Topic::find(options).await?, &bodies, connections(4), messages).await
        }
        Workload::FirstSend => send::first(options, &bodies).await,
    }
}
