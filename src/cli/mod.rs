//! The `tracing-cuda` command. Each subcommand has a file with its arguments and its work, and `command` lists them.

mod command;
mod console;
mod diff;
mod doctor;
mod flame;
mod input;
mod memory;
mod merge;
mod nsight;
mod options;
mod remote;
mod slow;
mod summary;
mod table;
mod top;

pub use command::main;
