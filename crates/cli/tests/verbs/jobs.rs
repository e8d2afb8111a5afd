//! Each rank has devices of its own, so that its packets cross the machine's switch.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Output};

use allfold::{Backend, Communicator, Options};

use crate::{ALLFOLD, allfold, command, expect};

const ENDLESS: &str = "bench all-reduce --backend verbs -b 8 -e 64K -i 8 -n 50 -w 0 --json";

fn require_the_machine() {
    assert!(std::env::var_os("IN_SOFT_ROCE").is_some(), "run this through tests/soft-roce");
}

/// Dropping it kills the ranks that are left.
pub struct Job(pub Vec<Child>);

impl Job {
    pub fn start(ports: &[&str], rank_command: impl Fn() -> Command) -> Self {
        require_the_machine();
        let master = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let start = |(rank, own_ports): (usize, &&str)| {
            let mut command = rank_command();
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", ports.len().to_string());
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", master.port().to_string());
            command.env("ALLFOLD_TOKEN", "test");
            command.env("ALLFOLD_VERBS_PORTS", own_ports).spawn().unwrap()
        };
        Self(ports.iter().enumerate().map(start).collect())
    }

    /// Returns once the first size has been timed.
    fn busy(ports: &[&str]) -> Self {
        let mut job = Self::start(ports, || allfold(ENDLESS));
        let mut row = String::new();
        BufReader::new(job.0[0].stdout.as_mut().unwrap()).read_line(&mut row).unwrap();
        assert!(row.contains("verbs"), "{:?}", job.finish());
        job
    }

    fn finish(mut self) -> Vec<Output> {
        self.0.drain(..).map(|rank| rank.wait_with_output().unwrap()).collect()
    }

    #[track_caller]
    pub fn expect(self, succeeds: bool, phrases_of_first: &[&str]) {
        let outputs = self.finish();
        expect(&outputs[0], succeeds, phrases_of_first);
        outputs.iter().for_each(|output| expect(output, succeeds, &[]));
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for rank in &mut self.0 {
            _ = rank.kill();
            _ = rank.wait();
        }
    }
}

/// Runs a command on the switch, and another when it is dropped.
pub struct Fault(&'static str);

impl Fault {
    pub fn inject(line: &str, remedy: &'static str) -> Self {
        require_the_machine();
        expect(&command(["sh", "-ec", line]).output().unwrap(), true, &[]);
        Self(remedy)
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        expect(&command(["sh", "-ec", self.0]).output().unwrap(), true, &[]);
    }
}

fn verify(ports: &[&str], flags: &str) {
    let line = format!("verify --backend verbs --only collectives,messages,one-sided {flags}");
    Job::start(ports, || allfold(&line)).expect(true, &["passed"]);
}

#[test]
fn every_call_is_right_on_two_rails() {
    verify(&["rxe0,rxe1", "rxe2,rxe3"], "--quick --memory shared");
}

#[test]
fn every_call_is_right_among_three_ranks() {
    verify(&["rxe0", "rxe1", "rxe2"], "--quick --memory host");
}

/// How often a device has gone back to send packets again.
fn retries_of(device: &str) -> u64 {
    let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/completer_retry_err");
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

#[test]
fn packet_loss_changes_no_result() {
    let _loss = Fault::inject(
        "for port in sw0 sw1; do tc qdisc add dev $port root netem loss 2%; done",
        "for port in sw0 sw1; do tc qdisc del dev $port root; done",
    );
    // `bench` fails if an element is wrong.
    let line = "bench all-reduce --backend verbs -b 8 -e 2M -f 8 -n 1 -w 0";
    let devices = ["rxe0", "rxe1"];
    let before = devices.map(retries_of);
    Job::start(&devices, || allfold(line)).expect(true, &[]);
    for (device, retries) in devices.into_iter().zip(before) {
        assert!(retries_of(device) > retries, "{device} sent nothing again");
    }
}

#[test]
fn a_killed_rank_is_named() {
    let mut job = Job::busy(&["rxe0", "rxe1", "rxe2"]);
    let pid = format!("pid {}", job.0[2].id());
    job.0[2].kill().unwrap();
    job.finish()[..2].iter().for_each(|output| expect(output, false, &["rank 2", &pid]));
}

#[test]
fn each_rank_finds_its_own_gid_and_a_wrong_one_lists_the_valid() {
    require_the_machine();
    let gids = ["3 (RoCE v2, 192.0.2.3)", "7 (RoCE v2, 192.0.2.4)"];
    let line = "verify --backend verbs --only messages --quick --filter burst";
    let info = allfold("info").env("ALLFOLD_VERBS_PORTS", "rxe2,rxe3").output().unwrap();
    for (port, gid) in ["rxe2:1", "rxe3:1"].into_iter().zip(gids) {
        expect(&info, true, &[&format!("chosen: {port} with GID {gid}")]);
    }
    Job::start(&["rxe2", "rxe3"], || allfold(line)).expect(true, &["1 passed"]);

    let mut wrong = allfold("bench barrier --backend verbs");
    wrong.env("ALLFOLD_VERBS_PORTS", "rxe3").env("ALLFOLD_VERBS_GID", "9");
    expect(&wrong.output().unwrap(), false, &["rxe3:1 has no GID at index 9", gids[1]]);
}

#[test]
fn a_low_memlock_limit_stages_or_says_what_is_needed() {
    let limited = |limit: &str| {
        // Root may otherwise lock any amount.
        let limiter = ["setpriv", "--bounding-set=-ipc_lock", "prlimit", limit, ALLFOLD];
        let line = "bench all-reduce --backend verbs --memory shared -b 9M -e 9M -n 1 -w 0";
        Job::start(&["rxe0", "rxe1"], || command(limiter.into_iter().chain(line.split(' '))))
    };
    limited("--memlock=8388608").expect(true, &[]);
    limited("--memlock=65536").expect(false, &["memlock limit is 64 KiB", "2097152 bytes"]);
}

#[test]
fn a_long_message_between_allocated_buffers_is_neither_copied_nor_registered() {
    const LEN: usize = (2 << 20) + 3;
    require_the_machine();
    let options = Options::default().backend(Backend::Verbs).verbs_ports("rxe0,rxe1");
    let comms = Communicator::threads(2, &options).unwrap();
    let pass = |source: &[u8], destination: &mut [u8]| {
        std::thread::scope(|scope| {
            scope.spawn(|| comms[0].send(source, 1, 0).unwrap());
            comms[1].receive(destination, 0, 0).unwrap();
        });
    };
    let protect = |buffers: [&[u8]; 2], access| {
        for buffer in buffers {
            // SAFETY: each is a mapping of its own, which nothing else uses meanwhile.
            assert_eq!(unsafe { libc::mprotect(buffer.as_ptr() as _, LEN, access) }, 0);
        }
    };
    let [mut source, mut destination] = [0, 1].map(|rank| comms[rank].allocate(LEN).unwrap());
    let bytes: Vec<u8> = (0..LEN).map(|index| (index % 251) as u8).collect();
    source.copy_from_slice(&bytes);
    // A copy would now fault, and a registration fail. The device has the pages already.
    protect([&source, &destination], libc::PROT_NONE);
    pass(&source, &mut destination);
    protect([&source, &destination], libc::PROT_READ | libc::PROT_WRITE);
    assert!(destination[..] == bytes[..]);
}
