#[derive(clap::Args)]
pub struct Args {}
pub fn run(_: Args, _: crate::output::Output) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
