// Loaded before a program. Node queues what a pipe does not take at once, and `process.exit` drops that queue.
// With blocking writes, as to a file or a terminal, all that was printed arrives.
"use strict";

process.execArgv = process.execArgv.filter((word) => word !== `--require=${__filename}`);

for (const name of ["stdout", "stderr"]) {
  const { get } = Object.getOwnPropertyDescriptor(process, name);
  let stream;
  // Making a stream takes milliseconds, so that waits for its first use.
  Object.defineProperty(process, name, {
    get() {
      if (!stream) {
        stream = get.call(process);
        if (stream._handle && stream._handle.setBlocking) stream._handle.setBlocking(true);
      }
      return stream;
    },
  });
}
