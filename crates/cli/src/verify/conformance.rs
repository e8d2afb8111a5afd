//! The conformance suite, which the first rank of each host runs within its own process.

use allfold::conformance::{self, Outcome};

use super::job::{Check, Finding, Grade, Job};
use crate::failure::Result;

const GRADES: [(Grade, char); 3] =
    [(Grade::Skipped, 's'), (Grade::Passed, 'p'), (Grade::Failed, 'f')];

pub fn checks() -> Vec<Check> {
    conformance::names().map(|name| Check::new(name, move |job| on_every_host(job, name))).collect()
}

/// A check counts as skipped only if no host could run it on any of the job's back ends.
fn on_every_host(job: &Job, name: &str) -> Result<Finding> {
    let (mut worst, mut notes) = (Grade::Skipped, Vec::new());
    for &backend in &job.backends {
        let mut own = String::new();
        if job.leads_host() {
            let (grade, note) =
                match conformance::run_built_in(name, &job.options.clone().backend(backend)) {
                    Ok(Outcome::Passed) => (Grade::Passed, String::new()),
                    Ok(Outcome::Skipped(reason)) => (Grade::Skipped, reason),
                    Ok(Outcome::Failed(reason)) => (Grade::Failed, reason),
                    Ok(other) => (Grade::Failed, format!("{other:?}")),
                    Err(error) => (Grade::Failed, error.to_string()),
                };
            own = format!("{}{note}", GRADES[grade as usize].1);
        }
        let all = job.exchange(&own)?;
        for host in &job.hosts {
            let told = &all[host.ranks[0]];
            let read = |&(grade, mark): &(Grade, char)| Some((grade, told.strip_prefix(mark)?));
            let (grade, note) = GRADES.iter().find_map(read).unwrap_or((Grade::Failed, told));
            worst = worst.max(grade);
            match grade {
                Grade::Failed => notes.push(format!("{backend} on {}: {note}", host.name)),
                Grade::Skipped if !notes.iter().any(|it| it == note) => notes.push(note.to_owned()),
                _ => {}
            }
        }
    }
    Ok(worst.because(notes.join("; ")))
}
