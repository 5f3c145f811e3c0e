//! Opens a store: loads a checkpoint, replays the log after it, and cuts off a torn tail.
//!
//! Invariant: bad bytes are cut only if nothing says that they were ever durable. A later frame, a later
//! segment, a checkpoint or the witness can each say so, and then the store is damaged and stays as it is.

use std::io;
use std::sync::Arc;

use apogee_common::{LogPosition, Timestamp};

use crate::aligned::BLOCK;
use crate::checkpoint::Checkpoints;
use crate::disk::{Access, Disk};
use crate::format::{Control, FEATURE_LEVEL, FORMAT_VERSION, FrameHeader, flag};
use crate::index::SealedIndex;
use crate::ledger::Ledger;
use crate::scan::{Piece, Scanner};
use crate::witness::Witness;
use crate::{Error, Maintenance, Options, State, Store, Writer, layout};

/// The most that is kept of a torn tail: about one frame. Past it, a recycled file holds only its earlier life.
const MAX_SET_ASIDE_BYTES: u64 = 16 << 20;
const MAX_TORN_TAILS_KEPT: usize = 4;

/// What the files say about a log before it is read.
pub(crate) struct Evidence<S> {
    pub files: Vec<LogPosition>,
    pub log_id: Option<u64>,
    pub checkpoints: Checkpoints,
    pub checkpoint: Option<Ledger<S>>,
    /// The log was once durable up to here.
    pub synced_to: LogPosition,
}

impl<S: State> Evidence<S> {
    pub fn gather(disk: &dyn Disk) -> Result<Self, Error> {
        let files = layout::list_segments(disk)?;
        let witness = Witness::load(disk)?;
        let mut log_id = None;
        for base in files.iter().rev() {
            let mut header = [0; FrameHeader::BYTES];
            disk.open(&layout::segment(*base), Access::Read)?.read_at(&mut header, 0)?;
            log_id = FrameHeader::decode(*base, &header).map(|(header, _)| header.log_id);
            if log_id.is_some() {
                break;
            }
        }
        let (checkpoints, checkpoint) = Checkpoints::load::<S>(disk, log_id)?;
        let log_id = log_id.or(checkpoint.as_ref().map(|ledger| ledger.log_id)).or(witness.map(|w| w.log_id));
        let witnessed =
            witness.filter(|witness| Some(witness.log_id) == log_id).map(|witness| witness.synced_to);
        // A checkpoint vouches for its segment's first frame, and the very first is durable from its birth.
        let first_frame = checkpoint.as_ref().map_or(LogPosition(0), |ledger| ledger.log.open_base) + 1;
        Ok(Self {
            files,
            log_id,
            checkpoints,
            checkpoint,
            synced_to: first_frame.max(witnessed.unwrap_or_default()),
        })
    }
}

/// A store, and its two workers. Nothing more is written or tidied until they are run, by
/// [`Background`](crate::Background) or step by step.
pub struct Opened<S> {
    pub store: Arc<Store<S>>,
    pub writer: Writer<S>,
    pub maintenance: Maintenance<S>,
}

/// Where replay ended.
#[derive(Default)]
struct End {
    position: LogPosition,
    previous_crc: u32,
    at_risk: bool,
}

impl<S: State> Store<S> {
    /// Recovers the store, or creates it, and commits a new epoch.
    pub fn open(disk: Arc<dyn Disk>, options: Options) -> Result<Opened<S>, Error> {
        let mut evidence = Evidence::<S>::gather(&*disk)?;
        if evidence.files.is_empty() && evidence.log_id.is_none() {
            create_log(&*disk)?;
            evidence = Evidence::gather(&*disk)?;
        }
        let (ledger, end) = replay(&*disk, &mut evidence)?;

        // Recovery has to work on a full disk too.
        disk.remove(layout::RESERVE)?;
        disk.remove(layout::SPARE)?;
        let base = ledger.log.open_base;
        let partial_block =
            if evidence.files.contains(&base) { cut_tail(&*disk, base, end.position)? } else { Vec::new() };

        let store = Arc::new(Self::new(disk, options, ledger, end.position));
        let mut writer = Writer::new(store.clone(), partial_block, end.previous_crc);
        let mut maintenance = Maintenance::new(store.clone(), evidence.checkpoints, &evidence.files);
        let mut sequencer = store.sequencer();
        let log = &mut sequencer.core.ledger.log;
        log.epoch += 1;
        let epoch = Control::Epoch { epoch: log.epoch, feature_level: FEATURE_LEVEL };
        if end.at_risk {
            tracing::warn!(
                "the last run may have lost messages that it acknowledged; their positions are skipped"
            );
            sequencer.roll(true);
        }
        sequencer.control(epoch);
        drop(sequencer);
        writer.flush()?;
        writer.sync()?;
        maintenance.witness()?;
        store.reserve.take(&*store.disk)?;
        if let Err(full) = store.reserve.check() {
            tracing::error!("{full}");
        }
        Ok(Opened { store, writer, maintenance })
    }
}

/// The first segment appears with its first frame in it, so one without that frame is always damage.
fn create_log(disk: &dyn Disk) -> io::Result<()> {
    let length = FrameHeader::BYTES as u32;
    let header =
        FrameHeader { version: FORMAT_VERSION, length, log_id: fastrand::u64(..), ..Default::default() };
    let mut bytes = [0; FrameHeader::BYTES];
    header.encode(LogPosition(0), &mut bytes);
    disk.write(layout::DRAFT, &bytes)?.sync()?;
    disk.rename(layout::DRAFT, &layout::segment(LogPosition(0)))?;
    disk.sync_folder(layout::LOG)
}

fn replay<S: State>(disk: &dyn Disk, evidence: &mut Evidence<S>) -> Result<(Ledger<S>, End), Error> {
    let files = &evidence.files;
    let missing = |base| Error::Damaged(layout::damage(disk, base, base, "the file is missing"));
    let mut ledger = evidence.checkpoint.take().unwrap_or_else(|| {
        let mut ledger = Ledger::<S>::default();
        ledger.log.open_base = files.first().copied().unwrap_or_default();
        if files.len() > 1 {
            tracing::info!("there is no checkpoint; replaying all {} segments of the log", files.len());
        }
        ledger
    });
    ledger.log_id = evidence.log_id.unwrap_or_default();
    let mut end = End { position: ledger.log.open_base, ..End::default() };
    let mut keys = Vec::new();
    loop {
        let base = ledger.log.open_base;
        let next_file = files.iter().copied().find(|file| *file > base);
        let was_durable = |position| next_file.is_some() || position < evidence.synced_to;
        if !files.contains(&base) {
            if was_durable(base) {
                return Err(missing(base));
            }
            break;
        }
        // A killed process leaves writes that look whole and are not durable. From here on they count.
        disk.open(&layout::segment(base), Access::Read)?.sync()?;
        let mut scanner = Scanner::open(disk, base, evidence.log_id)?;
        let mut bad = None;
        while let Some(piece) = scanner.next()? {
            match piece {
                Piece::Bad(piece) => drop(bad.get_or_insert(piece)),
                Piece::Frame(_) if bad.is_some() => {}
                Piece::Frame(frame) => {
                    frame.records().try_for_each(|record| ledger.replay(&record, &mut keys))?;
                    let header = frame.header;
                    let next = header.next(frame.position);
                    let is_salvaged_end = header.has(flag::SALVAGED) && header.has(flag::LAST);
                    let position = next_file.filter(|_| is_salvaged_end).unwrap_or(next);
                    end = End { position, previous_crc: frame.crc, at_risk: header.has(flag::AT_RISK) };
                    if header.has(flag::LAST) {
                        ledger.roll(frame.end(), position);
                    }
                }
            }
        }
        if let Some(bad) = bad {
            if was_durable(bad.range.start) || bad.range.start < scanner.synced_to {
                return Err(Error::Damaged(layout::damage(disk, base, bad.at, bad.reason)));
            }
            break;
        }
        // A long replay must not hold every index in memory. The newest is left to maintenance.
        if ledger.unsealed.len() > 1
            && let Some(unsealed) = ledger.unsealed.pop_front()
        {
            SealedIndex::write(disk, ledger.log_id, unsealed.segment.base, &unsealed.index, None)?;
        }
    }
    let retained = ledger.log.closed.iter().map(|segment| segment.base);
    let gone = |base: &LogPosition| files.binary_search(base).is_err() && *base != ledger.log.open_base;
    match [ledger.log.start].into_iter().chain(retained).find(gone) {
        Some(base) => Err(missing(base)),
        None => Ok((ledger, end)),
    }
}

/// Sets aside what follows `end` in the open segment, and erases it durably, so that none of it can
/// reappear behind a new frame. Returns the bytes of the last, partial block.
fn cut_tail(disk: &dyn Disk, base: LogPosition, end: LogPosition) -> io::Result<Vec<u8>> {
    let file = disk.open(&layout::segment(base), Access::Write)?;
    let kept = end - base;
    let mut tail = vec![0; (file.size()? - kept).min(MAX_SET_ASIDE_BYTES) as usize];
    file.read_at(&mut tail, kept)?;
    if let Some(last) = tail.iter().rposition(|byte| *byte != 0) {
        let mut earlier: Vec<_> =
            disk.list(layout::CUT)?.into_iter().filter(|name| name.ends_with(".torn")).collect();
        earlier.sort_unstable();
        for name in earlier.iter().rev().skip(MAX_TORN_TAILS_KEPT - 1) {
            disk.remove(&format!("{}/{name}", layout::CUT))?;
        }
        let what = format!("{} bytes that follow the log's last whole frame", last + 1);
        match set_aside(disk, end, "torn", &tail[..=last]) {
            Ok(name) => tracing::info!("moved {what} to {name}"),
            // They were never acknowledged, so they must not keep a broker with a full disk from starting.
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                tracing::warn!("dropped {what}, as the disk has no room for a copy");
            }
            Err(error) => return Err(error),
        }
    }
    file.truncate(kept)?;
    file.sync()?;
    let mut partial_block = vec![0; kept as usize % BLOCK];
    let at = kept - partial_block.len() as u64;
    file.read_at(&mut partial_block, at)?;
    Ok(partial_block)
}

/// Keeps a durable copy of bytes that are about to be erased, and returns its path.
pub(crate) fn set_aside(
    disk: &dyn Disk,
    position: LogPosition,
    why: &str,
    bytes: &[u8],
) -> io::Result<String> {
    let name = format!("{}/{:020}-{}.{why}", layout::CUT, position.0, Timestamp::now());
    disk.write(&name, bytes).inspect_err(|_| drop(disk.remove(&name)))?.sync()?;
    disk.sync_folder(layout::CUT)?;
    Ok(disk.path(&name))
}
