#![no_main]
libfuzzer_sys::fuzz_target!(|data: &[u8]| nscell_fuzz::checks::archive(data));
