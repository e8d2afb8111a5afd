//! Slurm's lists of hosts, of tasks and of ports.
#![no_main]

use allfold::fuzzing::{first_slurm_host, read_slurm_step};

#[global_allocator]
static ALLOCATOR: allfold_fuzz::Frugal = allfold_fuzz::Frugal;

#[derive(Debug, arbitrary::Arbitrary)]
enum Input<'a> {
    Text {
        hosts: &'a str,
        tasks: &'a str,
        ports: &'a str,
        node: &'a str,
        size: u8,
    },
    /// A true list. Each host is names and brackets in turn.
    Hosts(Vec<Vec<(Name, Vec<Range>)>>),
    /// A true list of how many tasks how many nodes have.
    Tasks {
        runs: Vec<(u8, u8)>,
        node: u16,
    },
}

#[derive(Debug, arbitrary::Arbitrary)]
struct Name(u8, Vec<u8>);

#[derive(Debug, arbitrary::Arbitrary)]
struct Range {
    digits: u8,
    first: u64,
    last: Option<u64>,
}

impl Name {
    fn write(&self) -> String {
        const LETTERS: &[u8] = b"anZ09-._";
        let letter = |&index| char::from(LETTERS[usize::from(index) % LETTERS.len()]);
        [&self.0].into_iter().chain(&self.1).map(letter).collect()
    }
}

impl Range {
    fn number(&self, number: u64) -> String {
        format!("{number:00$}", usize::from(self.digits % 8))
    }

    fn write(&self) -> String {
        let ends = [self.first].into_iter().chain(self.last);
        ends.map(|end| self.number(end)).collect::<Vec<_>>().join("-")
    }
}

fn check_hosts(hosts: &[Vec<(Name, Vec<Range>)>]) {
    let part = |(name, ranges): &(Name, Vec<Range>)| match &ranges[..] {
        [] => name.write(),
        ranges => {
            let ranges: Vec<_> = ranges.iter().map(Range::write).collect();
            format!("{}[{}]", name.write(), ranges.join(","))
        }
    };
    let list: Vec<String> = hosts.iter().map(|host| host.iter().map(part).collect()).collect();
    let first = hosts.first().into_iter().flatten().flat_map(|(name, ranges)| {
        [name.write()].into_iter().chain(ranges.first().map(|range| range.number(range.first)))
    });
    let first = Some(first.collect::<String>()).filter(|first| !first.is_empty());
    assert_eq!(first_slurm_host(&list.join(",")), first);
}

fn read_step(hosts: &str, tasks: &str, ports: &str, node: &str, size: u8) -> Option<usize> {
    let variables = [
        ("SLURM_STEP_NODELIST", hosts),
        ("SLURM_STEP_TASKS_PER_NODE", tasks),
        ("SLURM_STEP_RESV_PORTS", ports),
        ("SLURM_NODEID", node),
        ("SLURM_STEP_NUM_TASKS", &size.to_string()),
    ];
    read_slurm_step(&variables, size.into())
}

fn check_tasks(runs: &[(u8, u8)], node: u16) {
    let run = |&(tasks, nodes): &(u8, u8)| match nodes {
        1 => tasks.to_string(),
        _ => format!("{tasks}(x{nodes})"),
    };
    let list = runs.iter().map(run).collect::<Vec<_>>().join(",");
    let mut nodes = runs.iter().flat_map(|&(tasks, nodes)| vec![usize::from(tasks); nodes.into()]);
    let expected = nodes.nth(node.into()).filter(|&tasks| tasks > 0);
    assert_eq!(read_step("a", &list, "", &node.to_string(), u8::MAX), expected);
}

libfuzzer_sys::fuzz_target!(|input: Input| match input {
    Input::Text { hosts, tasks, ports, node, size } => {
        first_slurm_host(hosts);
        read_step(hosts, tasks, ports, node, size);
    }
    Input::Hosts(hosts) => check_hosts(&hosts),
    Input::Tasks { runs, node } => check_tasks(&runs, node),
});
