//! What the sequencer, the writer, maintenance and readers share.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, MutexGuard};

use apogee_common::LogPosition;
use apogee_common::latency::Stopwatch;
use parking_lot::{Mutex, RwLock};

use crate::aligned::Buffers;
use crate::disk::Disk;
use crate::ledger::Ledger;
use crate::lock::{Bell, Lock};
use crate::recovery::End;
use crate::replication::Replication;
use crate::reserve::Reserve;
use crate::segments::Segments;
use crate::sequencer::Group;
use crate::spare::Spare;
use crate::tail::Tail;
use crate::unpack::Kept;
use crate::waiters::Waiters;
use crate::{Options, Sequencer, State, WriteError};

pub struct Store<S> {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) options: Options,
    pub(crate) log_id: u64,
    /// Never held across file access.
    pub(crate) core: Lock<Core<S>>,
    pub(crate) wake_writer: Bell,
    pub(crate) wake_maintenance: Bell,
    /// Moves only under `core`, so that no waiter misses it.
    commit: AtomicU64,
    /// Taken before `core`: to read a shelf, and exclusively to carry held messages forward.
    pub(crate) carrying: RwLock<()>,
    pub(crate) tail: Lock<Tail>,
    pub(crate) unpacked: Mutex<Kept>,
    pub(crate) headers_left_out: AtomicU64,
    pub(crate) segments: Segments,
    pub(crate) spare: Spare,
    pub(crate) reserve: Reserve,
    /// A segment in which a read has met damage.
    pub(crate) suspect: Mutex<Option<LogPosition>>,
    pub(crate) syncs: Stopwatch,
}

pub(crate) struct Core<S> {
    pub ledger: Ledger<S>,
    /// The end of all that is sequenced.
    pub end: LogPosition,
    /// Frames that wait for the writer. The last one is still gathering.
    pub groups: VecDeque<Group>,
    pub buffers: Buffers,
    pub waiters: Waiters,
    pub replication: Replication,
    /// The end of the last durable frame that has records or begins a segment.
    pub synced_to: LogPosition,
    /// The end of the last durable frame of any kind.
    pub durable_to: LogPosition,
    /// Why the writer's last attempt failed, while it keeps trying.
    pub blocked: Option<String>,
    /// Why the last step of maintenance failed.
    pub upkeep_failure: Option<String>,
    /// Why nothing more will ever be written.
    pub stopped: Option<WriteError>,
    /// The fates that this process has logged, by their word.
    pub outcomes: foldhash::HashMap<&'static str, u64>,
}

impl<S: State> Store<S> {
    pub(crate) fn new(disk: Arc<dyn Disk>, options: Options, ledger: Ledger<S>, end: &End) -> Self {
        Self {
            log_id: ledger.log_id,
            segments: Segments::new(disk.clone(), ledger.log_id),
            spare: Spare::default(),
            reserve: Reserve::new(options.reserve_bytes),
            core: Lock::new(Core {
                ledger,
                end: end.position,
                replication: Replication::new(end),
                groups: VecDeque::new(),
                buffers: Buffers::default(),
                waiters: Waiters::default(),
                synced_to: end.position,
                durable_to: end.position,
                blocked: None,
                upkeep_failure: None,
                stopped: None,
                outcomes: Default::default(),
            }),
            wake_writer: Bell::default(),
            wake_maintenance: Bell::default(),
            commit: AtomicU64::new(end.commit.0),
            suspect: Mutex::default(),
            syncs: Stopwatch::default(),
            carrying: RwLock::default(),
            tail: Lock::new(Tail::default()),
            unpacked: Mutex::default(),
            headers_left_out: AtomicU64::default(),
            disk,
            options,
        }
    }

    /// Chosen at random when the log was created.
    pub fn log_id(&self) -> u64 {
        self.log_id
    }

    /// Takes the one turn at the log. Hold it briefly, and never across a wait.
    pub fn sequencer(&self) -> Sequencer<'_, S> {
        Sequencer::new(self)
    }

    /// All before this may be acknowledged and read.
    pub fn commit_point(&self) -> LogPosition {
        LogPosition(self.commit.load(Ordering::Acquire))
    }

    /// Moves the commit point to what both this replica and the others have, and wakes whoever that serves.
    pub(crate) fn advance_commit(&self, mut core: MutexGuard<'_, Core<S>>) {
        let commit = core.replication.written.min(core.replication.replicated).max(self.commit_point());
        self.commit.store(commit.0, Ordering::Release);
        let (ready, has_unsealed) = (core.waiters.reached(commit), !core.ledger.unsealed.is_empty());
        drop(core);
        if has_unsealed {
            self.wake_maintenance.ring();
        }
        // Dropping a sender wakes its receiver too, but as a wait that failed.
        ready.into_iter().for_each(|waiter| _ = waiter.send(()));
    }

    /// Waits until the commit point reaches `position`. After an error it is unknown whether it ever will.
    pub async fn committed(&self, position: LogPosition) -> Result<(), WriteError> {
        while self.commit_point() < position {
            let signal = {
                let mut core = self.core.lock();
                match &core.stopped {
                    _ if self.commit_point() >= position => break,
                    Some(error @ (WriteError::Failed(_) | WriteError::NotMaster)) => {
                        return Err(error.clone());
                    }
                    _ if core.replication.is_short => return Err(WriteError::TooFewReplicas),
                    _ => core.waiters.for_commit(position),
                }
            };
            let _ = signal.await;
        }
        Ok(())
    }

    /// Waits until more messages can be taken without memory growing, or until they would be refused.
    pub async fn room(&self) {
        loop {
            let Some(signal) = self.sequencer().wait_for_room() else { return };
            let _ = signal.await;
        }
    }

    /// Ends all writing. What is not committed yet never will be.
    pub(crate) fn fail(&self, cause: &std::io::Error) -> WriteError {
        let error = WriteError::Failed(cause.to_string());
        let mut core = self.core.lock();
        core.stopped = Some(error.clone());
        core.waiters.interrupt_all();
        self.wake_maintenance.ring();
        error
    }
}
