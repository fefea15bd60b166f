//! The `nodeagent` command: arguments and rendering only.

mod args;
mod commands;
mod document;
mod failure;
mod render;
mod targets;
mod ui;

use std::process::ExitCode;

use clap::FromArgMatches;

/// Windows gives the main thread 1 MiB, which the commands' futures outgrow.
const STACK_BYTES: usize = 8 << 20;
const OPEN_FILES: u64 = 16_384;

fn main() -> ExitCode {
    if cfg!(unix) {
        return run();
    }
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run);
    thread.ok().and_then(|thread| thread.join().ok()).unwrap_or(ExitCode::FAILURE)
}

fn run() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    let format = args::format_of(&words);
    let refuse = |problem| ui::Ui::new(format).finish(Err(failure::Failure::refused(problem)));
    let words = match args::expand(words) {
        Ok(words) => words,
        Err(problem) => return refuse(problem),
    };
    let mut command = args::command();
    // kubectl runs a program of this name as its plugin.
    if words.first().and_then(|name| std::path::Path::new(name).file_stem()).is_some_and(|it| it == "kubectl-nodeagent")
    {
        command = command.bin_name("kubectl nodeagent");
    }
    let cli = match command.try_get_matches_from(words).and_then(|given| args::Cli::from_arg_matches(&given)) {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && format == args::Format::Json => return refuse(args::usage_problem(&error)),
        Err(error) => error.exit(),
    };
    let ui = ui::Ui::new(cli.global.output);
    // Each node in flight takes a few connections, and a shell's limit is often 1,024.
    let _ = rlimit::increase_nofile_limit(OPEN_FILES);
    // Two threads are plenty, and a daemon on a large machine should not have one for each core.
    let outcome = match tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build() {
        Ok(runtime) => {
            let outcome = runtime.block_on(commands::run(cli.command, &cli.global, &ui));
            runtime.shutdown_background();
            outcome
        }
        Err(error) => Err(failure::Failure::failed(nodeagent_proto::Problem::failed(error))),
    };
    ui.finish(outcome)
}
