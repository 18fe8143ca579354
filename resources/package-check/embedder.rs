//! A new crate's program, which boots the kernel that it is given.

fn main() -> Result<(), stent::Error> {
    let kernel = std::env::args_os().nth(1).expect("a kernel");
    let config = stent::Config::builder().kernel(kernel).cmdline("hello");
    let serial = stent::Serial::file("serial.log");
    stent::Vm::start(config.serial(serial).build())?.wait()?;
    Ok(())
}
