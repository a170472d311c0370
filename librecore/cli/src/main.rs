//! The `recore` command. `docs/reference/command.md` is its manual.

mod bench;
mod checkpoints;
mod cluster;
mod compact;
mod copy;
mod doctor;
mod export;
mod formats;
mod freeze;
mod import;
mod inputs;
mod inspect;
mod log;
mod monitor;
mod origin;
mod output;
mod recstore;
mod repair;
mod report;
mod reshard;
mod serve;
mod servers;
mod source;
mod status;
mod store;
mod terminal;
mod verify;

use std::process::ExitCode;

use clap::Parser;

/// Serves and manages recore's stores of embedding tables.
#[derive(Parser)]
#[command(name = "recore", version)]
enum Command {
    /// Serve a store, or one shard of one, until SIGTERM or Ctrl-C
    Serve(Box<serve::Serve>),
    /// Create a cluster, or remove a server from one
    #[command(subcommand)]
    Cluster(cluster::Cluster),
    /// Show each server's health, rows, memory and disk, and exit with 1 if any is unwell
    Status(status::Status),
    /// Take a checkpoint of a store on servers
    Checkpoint(checkpoints::Take),
    /// List the checkpoints of a store on servers
    Checkpoints(checkpoints::List),
    /// Put a store on servers back to a checkpoint
    Rollback(checkpoints::Rollback),
    /// List a store's checkpoints, and the tables of one
    Inspect(inspect::Inspect),
    /// Check every byte of a store's checkpoints, or of a frozen file
    Verify(verify::Verify),
    /// Copy every intact row of a damaged store to a new one, and list what was lost
    Repair(repair::Repair),
    /// Free the disk space that no checkpoint needs
    Compact(compact::Compact),
    /// Fill a table from Parquet, Arrow, safetensors, NumPy, PyTorch, word2vec or GloVe files, all or nothing
    Import(import::Import),
    /// Write a table to a Parquet, Arrow, safetensors, .npy, word2vec or GloVe file
    Export(export::Export),
    /// Write one read-only file to serve from
    Freeze(freeze::Freeze),
    /// Make a new store that holds only one checkpoint, or copy one to S3, back, or onto servers
    Copy(copy::CopyCheckpoint),
    /// Make a new store from one with another number of shards
    Reshard(reshard::Reshard),
    /// Write a page that shows where a traced run's time and memory went
    Report(report::Report),
    /// Measure this machine, and a store on it or on servers
    Bench(bench::Bench),
    /// Say what this machine can use, or which nodes' results are below a baseline
    Doctor(doctor::Doctor),
}

fn main() -> ExitCode {
    // A write past `ulimit -f` then fails with an error, in place of ending the process.
    _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default());
    let mut arguments = Vec::from_iter(std::env::args_os());
    if arguments.get(1).is_some_and(|command| command == "serve") {
        arguments = recstore::respell(arguments);
    }
    let result = match Command::parse_from(arguments) {
        Command::Serve(command) => command.run(),
        Command::Cluster(command) => command.run(),
        Command::Status(command) => command.run(),
        Command::Checkpoint(command) => command.run(),
        Command::Checkpoints(command) => command.run(),
        Command::Rollback(command) => command.run(),
        Command::Reshard(command) => command.run(),
        Command::Report(command) => command.run(),
        Command::Inspect(command) => command.run(),
        Command::Verify(command) => command.run(),
        Command::Repair(command) => command.run(),
        Command::Compact(command) => command.run(),
        Command::Import(command) => command.run(),
        Command::Export(command) => command.run(),
        Command::Freeze(command) => command.run(),
        Command::Copy(command) => command.run(),
        Command::Bench(command) => command.run(),
        Command::Doctor(command) => command.run(),
    };
    let Err(cause) = result else { return ExitCode::SUCCESS };
    terminal::warn(format!("{cause:#}"));
    ExitCode::from(if cause.is::<terminal::Usage>() { 2 } else { 1 })
}
