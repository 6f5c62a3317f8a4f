//! Bounds on the requests that the server holds, in number and in bytes: first back-pressure, then `busy`.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{pending, select};
use tokio::io::{self, AsyncRead, AsyncReadExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::unconstrained;
use tokio::time::timeout;

use super::backlog::Backlog;
use crate::config;
use crate::protocol::{ErrorCode, ErrorReply, MAX_REQUEST_BYTES};
use crate::sys::lock::lock;

/// How far ahead of its replies one connection is read.
const CONNECTION_REQUESTS: usize = 1024;
const CONNECTION_BYTES: usize = 2 * MAX_REQUEST_BYTES;
/// What a tenant can have unanswered while others fill the daemon's queue.
const RESERVE_REQUESTS: usize = 256;
const RESERVE_BYTES: usize = MAX_REQUEST_BYTES;
/// A frame is read in pieces of this size. The first is always taken, however slowly it comes.
const PIECE_BYTES: usize = 64 << 10;
/// A client that takes longer over a later piece is dropped.
const PIECE_TIME: Duration = Duration::from_secs(60);
/// How long a client may read nothing before it can be dropped to make room.
const STALL_TIME: Duration = Duration::from_secs(5);

/// Room for so many requests of so many KiB together.
pub struct BufferShare {
    requests: Arc<Semaphore>,
    kib: Arc<Semaphore>,
    total_kib: usize,
}

/// A request's place in one or two rooms.
pub struct Ticket {
    places: Vec<OwnedSemaphorePermit>,
    /// Its tenant's, which exists for as long as that has a request.
    reserve: Option<Arc<BufferShare>>,
}

impl BufferShare {
    fn new(requests: usize, bytes: usize) -> Self {
        let total_kib = (bytes >> 10).min(u32::MAX as usize);
        let requests = Semaphore::new(requests.min(Semaphore::MAX_PERMITS)).into();
        Self { requests, kib: Semaphore::new(total_kib).into(), total_kib }
    }

    pub fn for_connection() -> Self {
        Self::new(CONNECTION_REQUESTS, CONNECTION_BYTES)
    }

    pub async fn enter(&self, bytes: usize) -> Ticket {
        let request = self.requests.clone().acquire_owned().await;
        let kib = self.kib.clone().acquire_many_owned((bytes >> 10).min(self.total_kib) as u32).await;
        Ticket { places: [request, kib].into_iter().flatten().collect(), reserve: None }
    }
}

pub struct Intake {
    room: BufferShare,
    /// By tenant.
    reserves: Mutex<HashMap<Arc<str>, Weak<BufferShare>>>,
    patience: Duration,
    /// Bytes of frames that are being read, or that wait for a ticket.
    arriving: AtomicUsize,
    /// Bytes of replies for clients that have stopped reading.
    unread: AtomicUsize,
    /// For each of the two.
    max_bytes: usize,
    /// Requests that wait for a place.
    waiting: AtomicUsize,
    /// Requests that have found none in time.
    refused: AtomicUsize,
}

/// A frame's body, or only its start if there was no room for it.
pub struct Body<'a> {
    pub bytes: Vec<u8>,
    pub whole: bool,
    counted: Counted<'a>,
}

struct Counted<'a>(&'a AtomicUsize, usize);

impl<'a> Counted<'a> {
    fn new(total: &'a AtomicUsize, amount: usize) -> Self {
        total.fetch_add(amount, Ordering::Relaxed);
        Self(total, amount)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Intake {
    pub fn new(settings: &config::Scheduler) -> Self {
        let bytes = settings.queue_bytes();
        Self {
            room: BufferShare::new(settings.queue_requests.get() as usize, bytes),
            reserves: Mutex::default(),
            patience: Duration::from_millis(settings.busy_after_ms),
            arriving: 0.into(),
            unread: 0.into(),
            max_bytes: bytes.max(MAX_REQUEST_BYTES),
            waiting: 0.into(),
            refused: 0.into(),
        }
    }

    /// The tenant's reserve, and whether another tenant has requests too.
    fn reserve_of(&self, tenant: &Arc<str>) -> (Arc<BufferShare>, bool) {
        let mut reserves = lock(&self.reserves);
        reserves.retain(|_, reserve| reserve.strong_count() > 0);
        let reserve = reserves.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let reserve = Arc::new(BufferShare::new(RESERVE_REQUESTS, RESERVE_BYTES));
            reserves.insert(tenant.clone(), Arc::downgrade(&reserve));
            reserve
        });
        (reserve, reserves.len() > 1)
    }

    /// Adds a place in the daemon's queue to `ticket`, or else one in its tenant's reserve.
    pub async fn admit(
        &self,
        ticket: &mut Ticket,
        tenant: &Arc<str>,
        bytes: usize,
    ) -> Result<(), ErrorReply> {
        let (reserve, is_shared) = self.reserve_of(tenant);
        ticket.reserve = Some(reserve.clone());
        let in_queue = pin!(self.room.enter(bytes));
        let in_reserve = pin!(async { if is_shared { reserve.enter(bytes).await } else { pending().await } });
        let mut entering = select(in_queue, in_reserve).map(|first| first.factor_first().0);
        let place = match unconstrained(&mut entering).now_or_never() {
            Some(place) => place,
            None => {
                let _waiting = Counted::new(&self.waiting, 1);
                timeout(self.patience, entering).await.map_err(|_| {
                    self.refused.fetch_add(1, Ordering::Relaxed);
                    busy()
                })?
            }
        };
        ticket.places.extend(place.places);
        Ok(())
    }

    /// For as long as a client reads nothing: returns once what it holds is needed, and it must go. A client that
    /// is only paused, behind a pager for example, is left alone while there is room.
    pub async fn evict(&self, unsent: &Backlog) {
        loop {
            let _unread = Counted::new(&self.unread, unsent.bytes());
            let refused = self.refused.load(Ordering::Relaxed);
            tokio::time::sleep(STALL_TIME).await;
            let crowded =
                self.waiting.load(Ordering::Relaxed) > 0 || self.refused.load(Ordering::Relaxed) > refused;
            // Only a client that is behind keeps places for good.
            if (crowded && unsent.is_full()) || self.unread.load(Ordering::Relaxed) > self.max_bytes {
                return;
            }
        }
    }

    /// Reads `length` bytes. Memory is taken as they come, never on the header's word.
    pub async fn read_body(
        &self,
        reader: &mut (impl AsyncRead + Unpin),
        length: usize,
    ) -> io::Result<Body<'_>> {
        let mut body = Body {
            bytes: Vec::new(),
            whole: length <= MAX_REQUEST_BYTES,
            counted: Counted(&self.arriving, 0),
        };
        let mut left = length;
        while left > 0 {
            let piece = left.min(PIECE_BYTES);
            let kept = body.bytes.len();
            if kept > 0 && body.whole {
                body.counted.1 += piece;
                body.whole = self.arriving.fetch_add(piece, Ordering::Relaxed) + piece <= self.max_bytes;
            }
            if !body.whole && kept > PIECE_BYTES {
                body.bytes.truncate(PIECE_BYTES);
                body.bytes.shrink_to(2 * PIECE_BYTES);
                body.counted = Counted(&self.arriving, 0);
            }
            let start = body.bytes.len();
            body.bytes.resize(start + piece, 0);
            let reading = reader.read_exact(&mut body.bytes[start..]);
            if start == 0 {
                reading.await?
            } else {
                timeout(PIECE_TIME, reading).await??
            };
            left -= piece;
        }
        Ok(body)
    }
}

pub fn busy() -> ErrorReply {
    ErrorReply::new(ErrorCode::Busy, "the daemon's queue is full; try again later")
}
