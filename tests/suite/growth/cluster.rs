//! Processes that obey their supervisor's commands, and answer each with one line.

use std::ops::Range;
use std::pin::pin;
use std::time::{Duration, Instant};

use allfold::{Communicator, Error, Op, Options};
use futures_lite::future::{block_on, poll_once};
use rustix::process::Signal;

use crate::harness::{TIMEOUT, options};
use crate::job::{Job, free_port, listen, say, supervise};
use crate::processes::leftovers::assert_leaves_nothing;

/// Long enough for a process that has been told to join to be waiting, on most machines. No test
/// fails if it is not.
pub const MOMENT: Duration = Duration::from_millis(400);
pub const NEWCOMER: (&str, &str) = ("ALLFOLD_NEWCOMER", "1");

/// Checks that the group works, and says where this rank is in it.
pub fn describe(comm: &Communicator) -> Result<String, Error> {
    let mut data = vec![comm.rank() as u32; 50_000];
    comm.all_reduce(&mut data, Op::Sum)?;
    assert!(data.iter().all(|&sum| sum as usize == (0..comm.size()).sum()));
    assert_eq!(comm.is_newcomer(), comm.newcomers().contains(&comm.rank()));
    Ok(format!("{} of {}, new {:?}", comm.rank(), comm.size(), comm.newcomers()))
}

/// Polls a growth until it has ended, or for a moment.
fn grow_and_cancel(comm: &Communicator) -> Result<String, Error> {
    let (options, start) = (Options::default(), Instant::now());
    let mut growing = pin!(comm.grow_async(1, &options));
    while start.elapsed() < MOMENT {
        block_on(poll_once(&mut growing)).transpose()?;
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok("cancelled".to_owned())
}

fn obey(command: &str, comm: &mut Option<Communicator>) -> Result<String, Error> {
    let words: Vec<_> = command.split(' ').collect();
    let number = |at: usize| words[at].parse::<u64>().unwrap();
    let within = |at| Options::default().timeout(Duration::from_millis(number(at)));
    let old = || comm.as_ref().unwrap();
    let new = match words[..] {
        ["join"] => Communicator::join(&options())?,
        ["grow", _] => old().grow(number(1) as usize, &Options::default())?,
        ["grow", _, "async"] => {
            block_on(old().grow_async(number(1) as usize, &Options::default()))?
        }
        ["grow", _, "within", _] => old().grow(number(1) as usize, &within(3))?,
        ["grow", _, "at", at] => old().grow(number(1) as usize, &Options::default().address(at))?,
        ["shrink"] => old().shrink(&Options::default())?,
        ["check"] => return describe(old()),
        ["cancel"] => return grow_and_cancel(old()),
        ["timeout", _] => {
            return old().set_timeout(Duration::from_millis(number(1))).map(|()| "set".into());
        }
        _ => panic!("unknown command {command:?}"),
    };
    describe(comm.insert(new))
}

pub fn rank_code() {
    assert_leaves_nothing(|| {
        let mut comm = None;
        for command in std::iter::repeat_with(listen).take_while(|it| it != "end") {
            let answer = obey(&command, &mut comm);
            say(answer.unwrap_or_else(|it| format!("{:?} {:?}: {it}", it.kind(), it.blamed())));
        }
    });
}

/// Processes, numbered in the order in which they were started.
pub struct Cluster {
    pub job: Job,
    started: usize,
    port: u16,
    variables: Vec<(String, String)>,
}

impl Cluster {
    pub fn new(size: usize, variables: &[(&str, &str)]) -> Self {
        let variables = variables.iter().map(|it| (it.0.to_owned(), it.1.to_owned())).collect();
        let mut cluster = Self { job: Job::start([]), started: 0, port: free_port(), variables };
        (0..size).for_each(|rank| _ = cluster.start(rank, size, &[]));
        cluster.expect_job(0..size, "[]");
        cluster
    }

    /// Starts a process and has it join.
    pub fn start(&mut self, rank: usize, size: usize, variables: &[(&str, &str)]) -> usize {
        let mut command = Job::local_rank(rank, size, self.port);
        command.envs(self.variables.clone()).envs(variables.iter().copied());
        self.job.add(command);
        self.job.tell([self.started], "join");
        self.started += 1;
        self.started - 1
    }

    pub fn replace(&mut self, rank: usize, size: usize) -> usize {
        self.start(rank, size, &[NEWCOMER])
    }

    /// Starts a newcomer that has no rank.
    pub fn add(&mut self) -> usize {
        self.start(0, 1, &[NEWCOMER, ("RANK", ""), ("WORLD_SIZE", "")])
    }

    pub fn kill(&mut self, process: usize) {
        self.job.signal(process, Signal::KILL);
        self.job.wait(process);
    }

    /// Requires that these processes form a working group, in this order.
    #[track_caller]
    pub fn expect_job(&self, processes: impl IntoIterator<Item = usize>, newcomers: &str) {
        let processes = Vec::from_iter(processes);
        for (rank, &process) in processes.iter().enumerate() {
            self.job.expect([process], &format!("{rank} of {}, new {newcomers}", processes.len()));
        }
    }

    /// Requires an error that no timeout has caused, unless a command has set a short one.
    #[track_caller]
    pub fn expect_error(
        &self,
        processes: impl IntoIterator<Item = usize>,
        start: &str,
        words: &str,
    ) {
        let since = Instant::now();
        for answer in processes.into_iter().map(|process| self.job.hear(process)) {
            assert!(answer.starts_with(start) && answer.contains(words), "{answer}");
        }
        assert!(since.elapsed() < TIMEOUT / 3);
    }

    #[track_caller]
    pub fn expect_usable(&self, processes: Range<usize>) {
        self.job.tell(processes.clone(), "check");
        self.expect_job(processes, "[]");
    }

    #[track_caller]
    pub fn finish(self, processes: impl IntoIterator<Item = usize> + Clone) {
        self.job.tell(processes.clone(), "end");
        self.job.finish(processes);
    }
}

pub fn on_each_backend(size: usize, supervisor: impl Fn(Cluster)) {
    supervise(rank_code, || {
        for backend in ["shm", "tcp"] {
            println!("on {backend}");
            supervisor(Cluster::new(size, &[("ALLFOLD_BACKEND", backend)]));
        }
    });
}
