fn main() {
    // With this name, a later `dlopen("libcuda.so")` finds the library that was already opened by path.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so");
    println!("cargo::rerun-if-changed=build.rs");
}
