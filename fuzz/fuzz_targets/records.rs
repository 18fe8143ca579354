#![cfg_attr(fuzzing, no_main)]

stent_fuzz::main!(records);
