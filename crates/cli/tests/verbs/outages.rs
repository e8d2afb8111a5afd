//! A checked loop of all-reduces between two processes, while their rails go down and come back.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use allfold::{Communicator, Op};

use crate::command;
use crate::jobs::{Fault, Job};

/// The loop ends once the file of this name exists.
const STOP_FILE: &str = "VERBS_STOP_FILE";
/// Frames that are inline, written and fetched, of which the last are spread over the rails.
const LENGTHS: [usize; 3] = [4, 500, 40_000];
const ROUND: &str = "a round was right";

/// Makes this process a rank of the loop, if it was started as one. Returns whether it was.
fn run_as_rank() -> bool {
    let Some(stop_file) = std::env::var_os(STOP_FILE) else { return false };
    let comm = Communicator::from_env().unwrap();
    for round in 0u64.. {
        for len in LENGTHS {
            let values = |factor: u64| (0..len as u64).map(move |at| factor * (at + round));
            let mut data = Vec::from_iter(values(comm.rank() as u64 + 1));
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            assert!(data.into_iter().eq(values(3)), "round {round} is wrong");
        }
        let mut stops = [u64::from(std::fs::exists(&stop_file).unwrap())];
        comm.all_reduce(&mut stops, Op::Sum).unwrap();
        if stops != [0] {
            break;
        }
        println!("{ROUND}");
    }
    true
}

struct Loop {
    job: Job,
    folder: tempfile::TempDir,
    /// A message for each round that rank 0 has finished.
    rounds: std::sync::mpsc::Receiver<()>,
}

impl Loop {
    /// Its ranks are this program, which runs the calling test again.
    fn start(ports: &[&str]) -> Self {
        let (program, folder) = (std::env::current_exe().unwrap(), tempfile::tempdir().unwrap());
        let test = std::thread::current().name().unwrap().to_owned();
        let mut job = Job::start(ports, || {
            let mut rank = command([program.to_str().unwrap(), "--exact", "--nocapture", &test]);
            rank.env("ALLFOLD_BACKEND", "verbs").env(STOP_FILE, folder.path().join("stop"));
            rank
        });
        let (sender, rounds) = std::sync::mpsc::channel();
        for (rank, child) in job.0.iter_mut().enumerate() {
            let (lines, sender) =
                (BufReader::new(child.stdout.take().unwrap()).lines(), sender.clone());
            let lines =
                lines.map_while(Result::ok).filter(move |it| rank == 0 && it.ends_with(ROUND));
            std::thread::spawn(move || lines.for_each(|_| _ = sender.send(())));
        }
        Self { job, folder, rounds }
    }

    /// Waits for a round that has begun after this call.
    fn pass_a_round(&mut self) {
        while self.rounds.try_recv().is_ok() {}
        if self.rounds.iter().take(2).count() < 2 {
            Job(std::mem::take(&mut self.job.0)).expect(true, &[]);
            panic!("the loop has ended");
        }
    }

    /// Waits for a round of which a good part leaves `device`.
    fn expect_traffic_on(&mut self, device: usize) {
        let path = format!("/sys/class/net/sw{device}/statistics/rx_bytes");
        let bytes = || std::fs::read_to_string(&path).unwrap().trim().parse::<usize>().unwrap();
        let (give_up, before) = (Instant::now() + Duration::from_secs(120), bytes());
        while bytes() - before < 8 * LENGTHS[2] {
            assert!(Instant::now() < give_up, "rxe{device} carries nothing");
            self.pass_a_round();
        }
    }

    fn stop(self) {
        std::fs::write(self.folder.path().join("stop"), "").unwrap();
        self.job.expect(true, &[]);
    }
}

#[test]
fn a_loop_survives_the_loss_and_return_of_each_of_two_rails() {
    if run_as_rank() {
        return;
    }
    let mut job = Loop::start(&["rxe0,rxe1", "rxe2,rxe3"]);
    job.expect_traffic_on(1);
    // First rank 0 loses its first port, and then rank 1 its second.
    for (device, cut, remedy) in [
        (0, "ip link set sw0 down", "ip link set sw0 up; sleep 1"),
        (3, "ip link set sw3 down", "ip link set sw3 up; sleep 1"),
    ] {
        let cut = Fault::inject(cut, remedy);
        job.pass_a_round();
        drop(cut);
        job.expect_traffic_on(device);
    }
    job.stop();
}

#[test]
fn a_loop_survives_a_flap_of_the_only_rail() {
    if run_as_rank() {
        return;
    }
    let mut job = Loop::start(&["rxe0", "rxe1"]);
    job.pass_a_round();
    drop(Fault::inject("ip link set sw1 down; sleep 2", "ip link set sw1 up"));
    job.expect_traffic_on(1);
    job.stop();
}
