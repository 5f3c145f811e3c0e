//! Reading partitions: their records, their offsets, and where an epoch ended.

use std::time::Duration;

use apogee_broker::{ByTopic, Denial, Fetch, Fetching, Seek, Sought, Verdict, Wanted};
use apogee_common::Timestamp;
use apogee_common::record_batch::signed;

use super::codes::{About, NONE, UNSUPPORTED_VERSION};
use super::reader::{NO_IDS, Reader};
use super::writer::Writer;
use super::{Call, Handled, each};

const NO_SUCH_SESSION: i16 = 70;
/// After a fetch that came back empty for lack of memory, since its client asks again at once.
const SPENT_PAUSE: Duration = Duration::from_millis(250);
/// Times that name a place.
const END: i64 = -1;
const FIRST: i64 = -2;
const LATEST_TIME: i64 = -3;

pub(super) async fn fetch(
    call: &Call<'_>,
    fetching: &mut Fetching,
    request: &mut Reader<'_>,
    reply: &mut Writer,
) -> Handled {
    let _replica = (request.version < 15).then(|| request.i32()).transpose()?;
    let (hold, min_bytes, max_bytes, reads_committed) =
        (request.millis()?, request.size()?, request.size()?, request.bool()?);
    let session = request.since(7, |it| Ok((it.i32()?, it.i32()?)))?;
    let topics = request.by_topic(13, |it| {
        let (leader_epoch, offset) = (it.since(9, Reader::i32)?.unwrap_or(-1), it.i64()?);
        let (_last_epoch, _first) = (it.since(12, Reader::i32)?, it.since(5, Reader::i64)?);
        Ok(Wanted { leader_epoch, offset, max_bytes: it.size()? })
    })?;
    // We open no session, and so each request is whole. This one continues another broker's.
    if session.is_some_and(|(_, epoch)| epoch > 0) {
        reply.throttle(0).i16(NO_SUCH_SESSION).i32(0).empty_list();
        return Ok(());
    }
    let fetch = Fetch { topics, min_bytes, max_bytes: call.share.reply_bytes(max_bytes), hold };
    let asker = (call.pass, call.needs.topic);
    let parts = call.as_leader(async |broker| broker.fetch(asker, fetching, &fetch).await).await;
    reply.pause = parts.as_ref().map(|(_, pause)| *pause).unwrap_or_default();
    let mut parts = parts.map(|(parts, _)| parts);
    if !call.share.may_deliver(parts.iter().flatten().flatten().map(|part| part.batches.capacity()).sum()) {
        parts.iter_mut().flatten().flatten().for_each(|part| part.batches = Vec::new());
        reply.pause = reply.pause.max(SPENT_PAUSE);
    }
    reply.throttle(0).since(7, |it| it.i16(NONE).i32(0)).by_topic(
        &fetch.topics,
        each(parts),
        |it, index, part| {
            let [end, first] =
                part.as_ref().map_or([-1; 2], |it| [it.bounds.next.0 as i64, it.bounds.first.0 as i64]);
            // All that is committed is stable, nothing was aborted, and no other replica is preferred.
            it.i32(index).code(About::Fetch, &part).i64(end).i64(end).since(5, |it| it.i64(first));
            it.empty_or_null_list(reads_committed)
                .since(11, |it| it.i32(-1))
                .records(part.map(|part| part.batches).unwrap_or_default())
        },
    );
    Ok(())
}

async fn seek(
    call: &Call<'_>,
    topics: &[ByTopic<(i32, Seek)>],
) -> impl Iterator<Item = Verdict<Option<Sought>>> + use<> {
    each(call.as_leader(async |broker| broker.seek((call.pass, call.needs.topic), topics).await).await)
}

pub(super) async fn list_offsets(call: &Call<'_>, request: &mut Reader<'_>, reply: &mut Writer) -> Handled {
    let (_replica, _isolation, mut are_known) = (request.i32()?, request.since(2, Reader::i8)?, Vec::new());
    let topics = request.by_topic(NO_IDS, |it| {
        let (epoch, time) = (it.since(4, Reader::i32)?.unwrap_or(-1), it.i64()?);
        are_known.push(time >= if it.version >= 7 { LATEST_TIME } else { FIRST });
        let seek = match time {
            FIRST => Seek::First,
            LATEST_TIME => Seek::LatestTime,
            ..=END => Seek::End,
            _ => Seek::Time(Timestamp(time as u64)),
        };
        Ok((epoch, seek))
    })?;
    let answers = seek(call, &topics).await.zip(are_known);
    reply.throttle(2).by_topic(&topics, answers, |it, index, (verdict, is_known)| {
        let found = verdict.as_ref().ok().copied().flatten().filter(|_| is_known);
        it.i32(index).i16(if is_known { About::Fetch.code(&verdict) } else { UNSUPPORTED_VERSION });
        it.i64(found.and_then(|it| it.born_at).map_or(-1, signed))
            .i64(found.map_or(-1, |it| it.offset.0 as i64));
        it.since(4, |it| it.i32(found.map_or(-1, |it| it.leader_epoch)))
    });
    Ok(())
}

/// A consumer asks this after a failover, to learn whether it has read anything that is gone. Only what is committed is
/// served, so every epoch up to ours reaches to the end.
pub(super) async fn epoch_ends(call: &Call<'_>, request: &mut Reader<'_>, reply: &mut Writer) -> Handled {
    let (_replica, mut asked) = (request.since(3, Reader::i32)?, Vec::new());
    let topics = request.by_topic(NO_IDS, |it| {
        let known = it.i32()?;
        asked.push(it.i32()?);
        Ok((known, Seek::End))
    })?;
    reply.throttle(0).by_topic(
        &topics,
        seek(call, &topics).await.zip(asked),
        |it, index, (verdict, epoch)| {
            let verdict = verdict.and_then(|found| found.ok_or_else(|| Denial::Unavailable.into()));
            let end = verdict.as_ref().ok().filter(|end| (0..=end.leader_epoch).contains(&epoch));
            let (epoch, end) = end.map_or((-1, -1), |end| (epoch, end.offset.0 as i64));
            it.code(About::Fetch, &verdict).i32(index).i32(epoch).i64(end)
        },
    );
    Ok(())
}
