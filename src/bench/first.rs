//! Times a server's start, by trying the whole way from the nameserver on until it works.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use apogee_common::Timestamp;
use apogee_common::remoting::request;

use super::link::accepted;
use super::message::{Bodies, Frames, Kind};
use super::report::{First, unix_time};
use super::topic::{RETRY_PAUSE, Topic};
use super::{Options, pull};

pub async fn send(options: &Options, bodies: &Bodies) -> Result<First> {
    let send_one = async || {
        let broker = &Topic::find_or_create(options).await?.brokers[0];
        let mut link = broker.connect().await?;
        Frames::new(broker, bodies, Kind::Plain, 0).push(&mut link.outbox, 0, 0, Timestamp::now());
        accepted(link.reply().await?).map(drop)
    };
    let outcome = keep_trying(options, send_one).await;
    outcome.with_context(|| format!("no send was acknowledged within {:?}", options.timeout))
}

pub async fn pull(options: &Options) -> Result<First> {
    let pull_one = async || {
        for broker in Topic::find(options).await?.brokers {
            let ends = broker.offsets(request::MAX_OFFSET).await?;
            if let Some((queue, end)) = (0..).zip(ends).find(|(_, end)| *end > 0) {
                return pull::one_body(&mut broker.connect().await?, &broker, queue, end - 1).await.map(drop);
            }
        }
        bail!("the topic is empty")
    };
    let outcome = keep_trying(options, pull_one).await;
    outcome.with_context(|| format!("no message was read within {:?}", options.timeout))
}

async fn keep_trying(options: &Options, attempt: impl AsyncFn() -> Result<()>) -> Result<First> {
    let (start, mut attempts, mut failure) = (Instant::now(), 1, anyhow!("the first try got no answer"));
    let trying = async {
        while let Err(error) = attempt().await {
            (attempts, failure) = (attempts + 1, error);
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    };
    if tokio::time::timeout(options.timeout, trying).await.is_err() {
        return Err(failure);
    }
    Ok(First { seconds: start.elapsed().as_secs_f64(), attempts, unix_time: unix_time() })
}
