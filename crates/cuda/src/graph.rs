//! Streams that are capturing a graph, and events. See the CUDA Programming Guide, "CUDA Graphs".

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Sender, channel};

use allfold_gpu_core::{Address, CheckedStream, Event, Stream};
use allfold_transport_core::{Error, ErrorKind, Result};
use cudarc::driver::result::event;
use cudarc::driver::sys::{self, CUevent_flags, CUstreamCaptureStatus};

use crate::driver::{Context, DespiteCaptures, OwnStream, Status, handle, invalid};

type Kept = Box<dyn Send>;

/// The number and the graph of the capture that `stream` is in, if any.
fn capture(stream: Stream) -> Result<Option<(u64, sys::CUgraph)>> {
    use CUstreamCaptureStatus::*;
    let (mut status, mut id, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
    // SAFETY: the stream is the caller's, and the driver writes three locals.
    unsafe {
        let (stream, unwanted) = (handle(stream), (null_mut(), null_mut()));
        sys::cuStreamGetCaptureInfo_v2(
            stream,
            &mut status,
            &mut id,
            &mut graph,
            unwanted.0,
            unwanted.1,
        )
    }
    .or_cannot("use the stream")?;
    match status {
        CU_STREAM_CAPTURE_STATUS_NONE => Ok(None),
        CU_STREAM_CAPTURE_STATUS_ACTIVE => Ok(Some((id, graph))),
        _ => Err(invalid("the stream's capture has been spoilt by an earlier error")),
    }
}

/// As [`Gpu::check_stream`](allfold_gpu_core::Gpu::check_stream).
pub(crate) fn check_stream(ours: &Context, stream: Stream) -> Result<CheckedStream> {
    if stream.simulation.is_some() {
        return Err(invalid("the stream is a simulated one, and this rank's GPU is real"));
    }
    let _restore = ours.enter()?;
    let (capture, mut context, mut id) = (capture(stream)?, null_mut(), 0);
    // SAFETY: the stream is the caller's, and the driver writes one local.
    unsafe { sys::cuStreamGetCtx(handle(stream), &mut context) }.or_cannot("use the stream")?;
    if context != ours.cu_ctx() {
        let ordinal = ours.ordinal();
        return Err(invalid(format!(
            "the stream belongs to another CUDA context than this rank's on GPU {ordinal}"
        )));
    }
    if let Some((id, _)) = capture {
        return Ok(CheckedStream { stream, is_capturing: true, id });
    }
    // SAFETY: as above.
    unsafe { sys::cuStreamGetId(handle(stream), &mut id) }.or_cannot("use the stream")?;
    Ok(CheckedStream { stream, is_capturing: false, id })
}

/// The driver's own thread must neither call it nor block, so a thread of ours does the drops.
fn reaper() -> Result<&'static Sender<Kept>> {
    static REAPER: OnceLock<Sender<Kept>> = OnceLock::new();
    if let Some(reaper) = REAPER.get() {
        return Ok(reaper);
    }
    let (sender, values) = channel();
    (std::thread::Builder::new().name("allfold-graphs".into()))
        .spawn(move || values.into_iter().for_each(drop::<Kept>))
        .map_err(|it| Error::from_source(ErrorKind::Unavailable, "cannot start a thread", it))?;
    Ok(REAPER.get_or_init(|| sender))
}

/// As [`Gpu::keep_with_graph`](allfold_gpu_core::Gpu::keep_with_graph), with the context current.
pub(crate) fn keep(stream: Stream, value: Kept) -> Result<()> {
    type Parcel = (&'static Sender<Kept>, Kept);
    unsafe extern "C" fn destroy(parcel: *mut c_void) {
        // SAFETY: it is the box from below, and the driver calls this once.
        let (reaper, value) = *unsafe { Box::from_raw(parcel.cast::<Parcel>()) };
        _ = reaper.send(value);
    }
    let (_, graph) = capture(stream)?.ok_or_else(|| invalid("the stream's capture has ended"))?;
    let (parcel, mut object) = (Box::into_raw(Box::<Parcel>::new((reaper()?, value))), null_mut());
    let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    // SAFETY: the object owns the parcel if it is made, and the graph takes its own reference.
    unsafe {
        sys::cuUserObjectCreate(&mut object, parcel.cast(), Some(destroy), 1, no_sync)
            .or_cannot("keep a call with its graph")
            .inspect_err(|_| destroy(parcel.cast()))?;
        let retained = sys::cuGraphRetainUserObject(graph, object, 1, 0);
        sys::cuUserObjectRelease(object, 1);
        retained.or_cannot("keep a call with its graph")
    }
}

pub(crate) struct CudaEvent {
    event: sys::CUevent,
    /// It makes the reports, and is made for the first.
    reporter: Option<OwnStream>,
    context: Context,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for CudaEvent {}

impl CudaEvent {
    pub fn new(context: &Context) -> Result<Self> {
        let _restore = context.enter()?;
        let event =
            event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING).or_cannot("make an event")?;
        Ok(Self { event, reporter: None, context: context.clone() })
    }
}

impl Event for CudaEvent {
    fn record(&mut self, stream: Stream) -> Result<()> {
        let _restore = self.context.enter()?;
        // SAFETY: the event is ours, and the stream the caller's.
        unsafe { sys::cuEventRecord(self.event, handle(stream)) }.or_cannot("record an event")
    }

    fn hold(&mut self, stream: Stream) -> Result<()> {
        let _restore = self.context.enter()?;
        // SAFETY: the event is ours, and the stream the caller's.
        unsafe { sys::cuStreamWaitEvent(handle(stream), self.event, 0) }
            .or_cannot("make a stream wait")
    }

    unsafe fn report(&mut self, word: Address, value: u64) -> Result<()> {
        let (_restore, _despite) = (self.context.enter()?, DespiteCaptures::new());
        // SAFETY: the event is ours, and the caller keeps the word, which is pinned.
        unsafe {
            if sys::cuEventQuery(self.event) == sys::CUresult::CUDA_SUCCESS {
                AtomicU64::from_ptr(word as _).store(value, Ordering::Release);
                return Ok(());
            }
        }
        let stream = match &self.reporter {
            Some(reporter) => reporter.0,
            None => self.reporter.insert(OwnStream::new()?).0,
        };
        self.hold(stream)?;
        // SAFETY: the caller keeps the word.
        unsafe { sys::cuStreamWriteValue64_v2(handle(stream), word, value, 0) }
            .or_cannot("have a stream report")
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        let _restore = self.context.enter();
        self.reporter = None;
        // SAFETY: the event is ours. The driver keeps it for any stream that still waits.
        unsafe { sys::cuEventDestroy_v2(self.event) };
    }
}
