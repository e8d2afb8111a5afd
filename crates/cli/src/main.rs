//! The `allfold` command.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut words = env::args_os();
    let name = words.next().unwrap_or_default();
    let program = env::current_exe().map_or(name, Into::into);
    // SAFETY: no other thread has been started yet.
    unsafe { allfold_cli::run(vec![program], words.collect()) }.into()
}
