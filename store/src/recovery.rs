//! Opens a store: loads a checkpoint, replays the log after it, and cuts off a torn tail.
//!
//! Invariant: bad bytes are cut only if nothing says that they were ever durable. A later frame, a later
//! segment, a checkpoint or the witness can each say so, and then the store is damaged and stays as it is.

use std::io;
use std::sync::Arc;

use apogee_common::cluster::level;
use apogee_common::{LogPosition, Timestamp};

use crate::aligned::BLOCK;
use crate::checkpoint::Checkpoints;
use crate::disk::{Access, Disk};
use crate::format::{FORMAT_VERSION, FrameHeader, flag};
use crate::index::SealedIndex;
use crate::ledger::Ledger;
use crate::scan::{Piece, Scanner};
use crate::witness::Witness;
use crate::{ALONE, Error, Maintenance, Options, State, Store, Writer, layout};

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
    /// Whether frames after its last may have been acknowledged and lost.
    pub is_at_risk: bool,
}

/// What a replica knows of its log that the files do not say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Origin {
    /// Where this copy of it began.
    pub start: LogPosition,
    /// Whether another replica may have written some of it.
    pub is_shared: bool,
}

/// Where replay ended.
#[derive(Default)]
pub(crate) struct End {
    pub position: LogPosition,
    /// The most that the log itself says is committed.
    pub commit: LogPosition,
    pub link: Option<u32>,
    previous_crc: u32,
    at_risk: bool,
}

impl<S: State> Store<S> {
    /// Recovers the store of a lone broker, or creates it, and commits a new epoch.
    pub fn open(disk: Arc<dyn Disk>, options: Options) -> Result<Opened<S>, Error> {
        let mut opened = match Self::recover(disk.clone(), options.clone(), Origin::default())? {
            Some(opened) => opened,
            None => Self::create(disk, options, fastrand::u64(..))?,
        };
        let (epoch, past) = opened.next_lone_epoch();
        opened.store.lead(epoch, past);
        opened.store.set_replicated(ALONE);
        opened.writer.flush()?;
        opened.writer.sync()?;
        opened.maintenance.witness()?;
        Ok(opened)
    }

    /// Recovers the store as a slave, and adds nothing to it. `None` if there is no log.
    pub fn recover(
        disk: Arc<dyn Disk>,
        options: Options,
        origin: Origin,
    ) -> Result<Option<Opened<S>>, Error> {
        let mut evidence = Evidence::<S>::gather(&*disk)?;
        if evidence.files.is_empty() && evidence.log_id.is_none() {
            return Ok(None);
        }
        let (ledger, end) = replay(&*disk, &mut evidence, origin)?;

        // Recovery has to work on a full disk too.
        disk.remove(layout::RESERVE)?;
        disk.remove(layout::SPARE)?;
        let base = ledger.log.open_base;
        let partial_block =
            if evidence.files.contains(&base) { cut_tail(&*disk, base, end.position)? } else { Vec::new() };
        Opened::new(Self::new(disk, options, ledger, &end), &end, partial_block, evidence.checkpoints)
            .map(Some)
    }

    /// Makes a new log, in a directory that has none.
    pub fn create(disk: Arc<dyn Disk>, options: Options, log_id: u64) -> Result<Opened<S>, Error> {
        create_log(&*disk, log_id)?;
        Self::recover(disk.clone(), options, Origin::default())?.ok_or_else(|| Error::NoLog(disk.path("")))
    }

    /// Begins to copy a log at the segment `start`, in a directory that has none.
    pub fn begin_copy(
        disk: Arc<dyn Disk>,
        options: Options,
        log_id: u64,
        start: LogPosition,
    ) -> Result<Opened<S>, Error> {
        disk.remove(layout::SPARE)?;
        let mut ledger = Ledger::<S> { log_id, ..Ledger::default() };
        (ledger.log.start, ledger.log.open_base) = (start, start);
        let end = End { position: start, commit: start, ..End::default() };
        Opened::new(Self::new(disk, options, ledger, &end), &end, Vec::new(), Checkpoints::default())
    }
}

impl<S: State> Opened<S> {
    fn new(
        store: Store<S>,
        end: &End,
        partial_block: Vec<u8>,
        checkpoints: Checkpoints,
    ) -> Result<Self, Error> {
        let store = Arc::new(store);
        store.reserve.take(&*store.disk)?;
        if let Err(full) = store.reserve.check() {
            tracing::error!("{full}");
        }
        let writer = Writer::new(store.clone(), partial_block, end.previous_crc);
        let maintenance = Maintenance::new(store.clone(), checkpoints);
        Ok(Self { store, writer, maintenance, is_at_risk: end.at_risk })
    }

    /// What to give [`Store::lead`] for a log that no other broker has.
    pub fn next_lone_epoch(&self) -> (u64, LogPosition) {
        let (epoch, end) = self.store.tip();
        (epoch + 1, if self.is_at_risk { end + Options::MAX_SEGMENT_BYTES } else { end })
    }
}

/// The first segment appears with its first frame in it, so one without that frame is always damage.
fn create_log(disk: &dyn Disk, log_id: u64) -> io::Result<()> {
    let length = FrameHeader::BYTES as u32;
    let header = FrameHeader { version: FORMAT_VERSION, length, log_id, ..Default::default() };
    let mut bytes = [0; FrameHeader::BYTES];
    header.encode(LogPosition(0), &mut bytes);
    disk.write(layout::DRAFT, &bytes)?.sync()?;
    disk.rename(layout::DRAFT, &layout::segment(LogPosition(0)))?;
    disk.sync_folder(layout::LOG)
}

fn replay<S: State>(
    disk: &dyn Disk,
    evidence: &mut Evidence<S>,
    origin: Origin,
) -> Result<(Ledger<S>, End), Error> {
    let files = &evidence.files;
    let missing = |base| Error::Damaged(layout::damage(disk, base, base, "the file is missing"));
    let mut ledger = evidence.checkpoint.take().unwrap_or_else(|| {
        let mut ledger = Ledger::<S>::default();
        (ledger.log.start, ledger.log.open_base) = (origin.start, files.first().copied().unwrap_or_default());
        if files.len() > 1 {
            tracing::info!("there is no checkpoint; replaying all {} segments of the log", files.len());
        }
        ledger
    });
    let start = ledger.log.open_base;
    ledger.log_id = evidence
        .log_id
        .ok_or_else(|| Error::Damaged(layout::damage(disk, start, start, "a frame's header is bad")))?;
    if ledger.log.feature_level > level::supported() {
        return Err(Error::Newer {
            what: format!("feature level {}", ledger.log.feature_level),
            position: start,
        });
    }
    let mut end = End { position: start, commit: start, ..End::default() };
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
                    end = End {
                        position: frame.next(next_file),
                        commit: end.commit.max(frame.header.commit),
                        link: frame.link(),
                        previous_crc: frame.crc,
                        at_risk: frame.header.has(flag::AT_RISK),
                    };
                    ledger.replay(&frame, end.position, &mut keys)?;
                }
            }
        }
        if let Some(bad) = bad {
            // A replica is cut at its damage, so that has to be given as the frame's position.
            let (synced_to, at) = if origin.is_shared {
                (scanner.synced_by_all_to, bad.range.start)
            } else {
                (scanner.synced_to, bad.at)
            };
            if was_durable(bad.range.start) || bad.range.start < synced_to {
                return Err(Error::Damaged(layout::damage(disk, base, at, bad.reason)));
            }
            break;
        }
        // A long replay must not hold every index in memory. The newest is left to maintenance.
        while ledger.unsealed.len() > 1
            && let Some(unsealed) = ledger.unsealed.pop_front_if(|oldest| oldest.next_base <= end.commit)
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
pub(crate) fn cut_tail(disk: &dyn Disk, base: LogPosition, end: LogPosition) -> io::Result<Vec<u8>> {
    let file = disk.open(&layout::segment(base), Access::Write)?;
    let kept = (end - base).min(file.size()?);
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
