#[derive(clap::Subcommand)]
pub enum Command {}
pub fn run(command: Command, _: crate::output::Output) -> anyhow::Result<()> {
    match command {}
}
