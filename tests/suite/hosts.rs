//! Hosts made of namespaces, on a switch that has a namespace too. None can reach the real network.
//!
//! A process holds each namespace until its input closes, so all is gone however the test ends.

use std::ffi::OsStr;
use std::io::Read;
use std::process::{Child, Command, Stdio};

pub use allfold_test_support::skip;

use crate::job::{Job, as_rank};

/// Every port is free on a new host.
pub const MASTER_PORT: u16 = 29500;

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Network, mount and host-name namespaces.
struct Namespace(Child);

impl Namespace {
    fn new(mut unshare: Command) -> Option<Self> {
        unshare.args(["--net", "--mount", "--uts", "sh", "-c", "echo && exec cat"]);
        let mut holder = Self(unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?);
        // Until it answers, the holder may still be in this machine's own namespaces.
        holder.0.stdout.take()?.read_exact(&mut [0]).ok()?;
        Some(holder)
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.0.id().to_string(), "--net", "--mount", "--uts", "--wd"]);
        if !is_root() {
            command.args(["--user", "--preserve-credentials"]);
        }
        command.arg(program);
        command
    }

    fn try_run(&self, script: &str) -> bool {
        let script = format!("PATH=$PATH:/usr/sbin:/sbin\n{script}");
        self.command("sh").args(["-ec", &script]).status().is_ok_and(|status| status.success())
    }

    fn run(&self, script: &str) {
        assert!(self.try_run(script), "{script}");
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// Host `n` is called `node<n>`, and has one interface on the switch.
pub struct Hosts {
    switch: Namespace,
    hosts: Vec<Namespace>,
}

impl Hosts {
    /// A host for each name of an interface. Where that is forbidden, the test is skipped.
    pub fn new(interfaces: &[&str]) -> Option<Self> {
        let mut unshare = Command::new("unshare");
        if !is_root() {
            unshare.args(["--user", "--map-root-user"]);
        }
        let commands = "ip link add switch up type bridge; ip link add spare type veth";
        let Some(switch) = Namespace::new(unshare).filter(|switch| switch.try_run(commands)) else {
            skip("it needs iproute2, and the right to make network namespaces with veth pairs");
            return None;
        };
        let plug_in = |(number, name)| {
            let host = Namespace::new(switch.command("unshare")).unwrap();
            let (holder, address) = (host.0.id(), Self::address(number));
            switch.run(&format!(
                "ip link add port{number} up master switch type veth peer name {name} netns {holder}"
            ));
            host.run(&format!(
                "hostname node{number}; ip link set lo up
                 ip address add {address}/24 dev {name}; ip link set {name} up"
            ));
            host
        };
        let hosts = interfaces.iter().enumerate().map(plug_in).collect();
        Some(Self { switch, hosts })
    }

    /// The host's address on the switch.
    pub fn address(host: usize) -> String {
        format!("192.0.2.{}", host + 1)
    }

    /// Runs a shell script as root of `host`. Its mounts are the host's own.
    pub fn run(&self, host: usize, script: &str) {
        self.hosts[host].run(script);
    }

    /// A command that runs `program` on `host`.
    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        self.hosts[host].command(program)
    }

    /// The command for one rank on `host`, of a job that meets at host 0.
    pub fn rank(&self, host: usize, rank: usize, size: usize) -> Command {
        let command = self.command(host, std::env::current_exe().unwrap());
        as_rank(command, rank, size, (&Self::address(0), MASTER_PORT))
    }

    /// Starts a rank on each of these hosts. Rank 0 must be on host 0.
    pub fn start(&self, host_of: &[usize]) -> Job {
        let ranks = host_of.iter().enumerate();
        Job::start(ranks.map(|(rank, &host)| self.rank(host, rank, host_of.len())))
    }

    /// Gives `host` a bridge that leads nowhere, as Docker does. `address` ends in a prefix length.
    pub fn add_dead_end(&self, host: usize, name: &str, address: &str) {
        let script =
            format!("ip link add {name} up type bridge; ip address add {address} dev {name}");
        self.run(host, &script);
    }

    /// Takes the link of `host` down, or up again.
    pub fn set_link(&self, host: usize, is_up: bool) {
        self.switch.run(&format!("ip link set port{host} {}", if is_up { "up" } else { "down" }));
    }

    /// Silently drops all to and from `host`, whose link stays up, or plugs it in again.
    pub fn set_cable(&self, host: usize, is_plugged: bool) {
        let master = if is_plugged { "master switch" } else { "nomaster" };
        self.switch.run(&format!("ip link set port{host} {master}"));
    }

    /// Silently drops all between these hosts. Each still reaches those that are in no cut.
    pub fn cut(&self, pair: [usize; 2]) {
        for host in pair {
            self.switch.run(&format!("ip link set port{host} type bridge_slave isolated on"));
        }
    }
}
