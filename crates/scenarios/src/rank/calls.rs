//! Making a scenario's calls, and checking their results.

use std::rc::Rc;

use allfold::sim::now;
use allfold::{
    Buffer, Collective, Communicator, Element, Error, ErrorKind, Failed, Options, Pending, Source,
};
use allfold_backend_sim::spawn_thread;
use futures_lite::FutureExt;
use futures_lite::future::BoxedLocal;

use super::Rank;
use crate::choices::Choices;
use crate::gpus::launch;
use crate::history::Entry;
use crate::memory::{Memory, POISON};
use crate::reference::{RankData, element};
use crate::scenario::{CallSpec, MessageSpec};

/// A call's buffers, and its error.
type Outcome = (Vec<Memory>, Option<Error>);

/// A call in flight. Its output is whether it succeeded.
pub type PendingCall = BoxedLocal<bool>;

/// How a rank makes a call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Async,
    /// It is async, and another thread blocks until it ends.
    WaitedFor,
    Blocking,
}

impl Rank {
    /// A buffer of `len` elements, which has `contents` from `start` on.
    fn memory(
        &self,
        shared_with: Option<&Communicator>,
        len: usize,
        start: usize,
        contents: &[u32],
    ) -> Memory {
        let mut memory = match shared_with.map(|comm| comm.allocate::<u32>(len)) {
            Some(Ok(shared)) => Memory::new(shared),
            None => Memory::new(vec![0; len]),
            Some(Err(error)) => {
                assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
                self.history.borrow_mut().was_refused_memory = true;
                Memory::new(vec![0; len])
            }
        };
        memory.0.fill(POISON);
        memory.0[start..][..contents.len()].copy_from_slice(contents);
        memory
    }

    pub(super) fn start(
        &self,
        comm: &Rc<Communicator>,
        step: Option<usize>,
        spec: CallSpec,
    ) -> PendingCall {
        let data = spec.rank_data(comm.rank(), comm.size());
        let ended = match spec.is_float {
            true => self.start_as::<f32>(comm, self.mode(step), &data, spec.is_shared),
            false => self.start_as::<u32>(comm, self.mode(step), &data, spec.is_shared),
        };
        self.record((comm, step), data.expected, data.in_place.map_or(0, |starts| starts.1), ended)
    }

    fn start_as<T: Element>(
        &self,
        comm: &Rc<Communicator>,
        mode: Mode,
        data: &RankData,
        is_shared: bool,
    ) -> BoxedLocal<Outcome> {
        let (call, RankData { input, output_len, .. }) = (data.call.clone(), data);
        let shared_with = (is_shared && self.gpu.is_none()).then_some(&**comm);
        let Some((input_start, _)) = data.in_place else {
            let input = self.memory(shared_with, input.len(), 0, input).cast::<T>();
            let output = self.memory(shared_with, *output_len, 0, &[]).cast::<T>();
            return match (&self.gpu, mode) {
                (Some(gpu), _) => gpu_outcome(launch(
                    gpu,
                    [output.elements(), input.elements()],
                    |on, [output, input]| comm.enqueue(on, &call, (&*input, output)),
                ))
                .boxed_local(),
                (_, Mode::Blocking) => {
                    self.block(0, comm, vec![output, input], move |comm, buffers| {
                        let [output, input] = buffers else { unreachable!("there are two") };
                        comm.run(&call, (input.elements(), output.elements_mut()))
                    })
                }
                _ => self.finish(mode, comm.start(&call, (input, output)), |(input, output)| {
                    vec![output.cast(), input.cast()]
                }),
            };
        };
        let buffer =
            self.memory(shared_with, input.len().max(*output_len), input_start, input).cast::<T>();
        match (&self.gpu, mode) {
            (Some(gpu), _) => gpu_outcome(launch(gpu, [buffer.elements()], |on, [buffer]| {
                comm.enqueue(on, &call, buffer)
            }))
            .boxed_local(),
            (_, Mode::Blocking) => self.block(0, comm, vec![buffer], move |comm, it| {
                comm.run(&call, it[0].elements_mut())
            }),
            _ => self.finish(mode, comm.start(&call, buffer), |it| vec![it.cast()]),
        }
    }

    /// Each rank puts `len` elements to the next, and gets back what it has been given itself.
    pub(super) fn use_heap(&self, comm: &Rc<Communicator>, step: usize, len: usize) -> PendingCall {
        let (group, rank, size) = (comm.clone(), comm.rank(), comm.size());
        let (room, history) = (self.memory(None, len, 0, &[]), self.history.clone());
        let calls = async move {
            let heap = group.symmetric_heap_async(4 * len + 64).await?;
            let array = heap.allocate::<u32>(len)?;
            heap.put_async(message(step, rank, len), array, (rank + 1) % size).await?;
            heap.barrier_async().await?;
            let got = heap.get_async(room, array, (rank + 2) % size).await?;
            heap.close_async().await.map(|()| got)
        };
        let expected = message(step, (rank + 1) % size, len);
        let refused = Memory::new(expected.clone());
        let ended = async move {
            match calls.await {
                // All ranks get this, and go on.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    history.borrow_mut().was_refused_memory = true;
                    (vec![refused], None)
                }
                Ok(got) => (vec![got], None),
                Err(error) => (vec![refused], Some(error)),
            }
        };
        self.record((comm, Some(step)), Some(expected), 0, ended)
    }

    /// Splits the even ranks from the odd, and has each part make a call.
    pub(super) fn split(&self, comm: &Rc<Communicator>, step: usize) -> PendingCall {
        let splitting = comm.split_async(Some(comm.rank() as u64 % 2), 0, &Options::default());
        let part = Rc::new(std::cell::OnceCell::new());
        let (this, made) = (Self { gpu: None, ..self.clone() }, part.clone());
        let ended = async move {
            (
                Vec::new(),
                splitting.await.map(|it| made.set(Rc::new(it.expect("it has a colour")))).err(),
            )
        };
        let split = self.record((comm, Some(step)), None, 0, ended);
        async move {
            let call = CallSpec::plain(Collective::AllReduce, 10);
            split.await
                && this.start(part.get().expect("the split has succeeded"), Some(step), call).await
        }
        .boxed_local()
    }

    fn mode(&self, step: Option<usize>) -> Mode {
        let salt = (self.rank << 8 | step.unwrap_or(255)) as u64;
        let modes = [Mode::Async, Mode::WaitedFor, Mode::Blocking, Mode::Blocking, Mode::Blocking];
        match Choices::new(&[], self.scenario.noise_seed ^ salt).pick(&modes) {
            _ if !self.scenario.has_threads => Mode::Async,
            Mode::Blocking if step.is_some_and(|it| self.scenario.steps[it].stays_in_flight) => {
                Mode::Async
            }
            mode => mode,
        }
    }

    /// Makes a blocking call on the rank's thread with this `number`.
    fn block<T: 'static>(
        &self,
        number: usize,
        comm: &Rc<Communicator>,
        mut buffers: Vec<Memory<T>>,
        call: impl FnOnce(&Communicator, &mut [Memory<T>]) -> Result<(), Error> + 'static,
    ) -> BoxedLocal<Outcome> {
        let comm = comm.clone();
        let work = move || {
            let error = call(&comm, &mut buffers).err();
            (buffers.into_iter().map(Memory::cast).collect(), error)
        };
        spawn_thread(self.rank, number, work).boxed_local()
    }

    fn finish<B: 'static>(
        &self,
        mode: Mode,
        pending: Pending<B>,
        list: fn(B) -> Vec<Memory>,
    ) -> BoxedLocal<Outcome> {
        let number = 1 + self.history.borrow().entries.len();
        match mode {
            Mode::WaitedFor => {
                spawn_thread(self.rank, number, move || host_outcome(pending.wait(), list))
                    .boxed_local()
            }
            _ => async move { host_outcome(pending.await, list) }.boxed_local(),
        }
    }

    pub(super) fn exchange(
        &self,
        comm: &Rc<Communicator>,
        step: usize,
        MessageSpec { distance, len, is_from_any }: MessageSpec,
    ) -> [PendingCall; 2] {
        let (rank, size, tag) = (comm.rank(), comm.size(), step as u32);
        let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
        let data = |rank| message(step, rank, len);
        if let Some(gpu) = &self.gpu {
            let sent = launch(gpu, [&data(rank)], |on, [data]| comm.send_on(on, &*data, to));
            let received =
                launch(gpu, [&vec![POISON; len]], |on, [room]| comm.receive_on(on, room, from));
            return [
                self.record((comm, Some(step)), None, 0, gpu_outcome(sent)),
                self.record((comm, Some(step)), Some(data(from)), 0, gpu_outcome(received)),
            ];
        }
        let (outgoing, room) =
            (self.memory(None, len, 0, &data(rank)), self.memory(None, len, 0, &[]));
        let mode = self.mode(Some(step));
        // A long send waits for its receive, so it needs a thread of its own.
        let sent = match mode {
            Mode::Blocking if (rank + step).is_multiple_of(2) => {
                self.block(usize::MAX - 1, comm, vec![outgoing], move |comm, it| {
                    comm.send(&it[0].0[..], to, tag)
                })
            }
            _ => self.finish(mode, comm.send_async(outgoing, to, tag), |it| vec![it]),
        };
        let source = if is_from_any { Source::Any } else { Source::Rank(from) };
        let received = if mode == Mode::Blocking {
            self.block(0, comm, vec![room], move |comm, it| {
                comm.receive(&mut it[0].0[..], source, tag).map(drop)
            })
        } else {
            let receiving = comm.receive_async(room, source, tag);
            async { host_outcome(receiving.await.map(|(it, _)| it), |it| vec![it]) }.boxed_local()
        };
        [
            self.record((comm, Some(step)), None, 0, sent),
            self.record((comm, Some(step)), Some(data(from)), 0, received),
        ]
    }

    /// Records a call in the history. Its first buffer must end up with `expected` from `start` on.
    fn record(
        &self,
        (comm, step): (&Communicator, Option<usize>),
        expected: Option<Vec<u32>>,
        start: usize,
        call: impl Future<Output = Outcome> + 'static,
    ) -> PendingCall {
        let history = self.history.clone();
        let entry = history.borrow().entries.len();
        let members = comm.job_ranks().into();
        history.borrow_mut().entries.push(Entry {
            step,
            members,
            began: now(),
            awaited: None,
            ended: None,
        });
        async move {
            history.borrow_mut().entries[entry].awaited = Some(now());
            let (mut buffers, error) = call.await;
            let (mut history, has_succeeded) = (history.borrow_mut(), error.is_none());
            let got = buffers.iter().take(1).flat_map(|buffer| &buffer.0[start..]);
            let mut pairs = expected.iter().flatten().zip(got).enumerate();
            if let Some((index, (wanted, got))) = pairs.find(|(_, (a, b))| has_succeeded && a != b)
            {
                let call = step.map_or("a successor's call".into(), |it| format!("step {it}"));
                history
                    .data_errors
                    .push(format!("element {index} of {call} is {got:#x}, not {wanted:#x}"));
            }
            buffers.iter_mut().for_each(|buffer| buffer.0.fill(POISON));
            history.returned_buffers.append(&mut buffers);
            history.entries[entry].ended = Some((now(), error));
            has_succeeded
        }
        .boxed_local()
    }
}

fn message(step: usize, rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| element(step as u64, rank, index)).collect()
}

async fn gpu_outcome(ended: BoxedLocal<(Vec<u32>, Option<Error>)>) -> Outcome {
    let (result, error) = ended.await;
    (vec![Memory::new(result)], error)
}

fn host_outcome<B>(ended: Result<B, Failed<B>>, list: impl Fn(B) -> Vec<Memory>) -> Outcome {
    match ended {
        Ok(buffers) => (list(buffers), None),
        Err(failed) => (list(failed.buffers), Some(failed.error)),
    }
}
