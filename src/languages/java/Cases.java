package nscell;

import java.io.*;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.ByteBuffer;
import java.util.*;

/**
 * A JVM that stays, and runs one test case after another, each in a class loader of its own. It never sees an answer, so
 * all that it says is the program's word. Its arguments are the main class, and then the program's.
 */
public final class Cases extends URLClassLoader {
    /** After so many a fresh JVM takes over, so that what cases leak never counts against a later one. */
    private static final int MOST_CASES = 500;
    /** How long a case's threads get to unwind after it has exited. */
    private static final int UNWIND_MS = 20;

    /** The program gets these, and {@link #exit}, in place of those of {@code FileDescriptor} and {@code System}. */
    public static FileDescriptor in, out, err;

    private static final Map<String, byte[]> patched = new HashMap<>();
    private static final Thread runner = Thread.currentThread();
    private static Closeable[] streams;
    private static volatile int exitCode;
    private static volatile boolean hasExited, isDamaged;

    private static final ThreadGroup threads = new ThreadGroup("main") {
        @Override
        public void uncaughtException(Thread thread, Throwable error) {
            isDamaged |= error instanceof VirtualMachineError;
            if (!hasExited) super.uncaughtException(thread, error);
        }
    };

    public static void main(String[] arguments) throws IOException {
        String[] folders = System.getProperty("java.class.path").split(":");
        URL[] path = new URL[folders.length];
        for (int index = 0; index < path.length; index++) path[index] = new File(folders[index]).toURI().toURL();
        Properties properties = System.getProperties();
        InputStream orders = new FileInputStream("/dev/fd/3");
        OutputStream done = new FileOutputStream("/dev/fd/5");
        for (int count = 1; orders.read() >= 0; count++) {
            System.setProperties((Properties) properties.clone());
            boolean goesOn;
            try (Cases loader = new Cases(path)) {
                goesOn = loader.run(arguments) && count < MOST_CASES;
            }
            done.write(new byte[] {(byte) (goesOn ? '!' : '.'), 0, (byte) exitCode, 0, 0});
        }
    }

    /** Nothing that the program prints from here on is seen, so it does not matter if it catches the error. */
    public static synchronized void exit(int code) {
        if (!hasExited) {
            exitCode = code;
            hasExited = true;
            closeStreams();
            runner.interrupt();
        }
        throw new Error("the program has exited");
    }

    private static void closeStreams() {
        for (Closeable stream : streams) {
            try {
                stream.close();
            } catch (IOException error) {
                isDamaged = true;
            }
        }
    }

    private Cases(URL[] path) {
        super(path, Cases.class.getClassLoader().getParent());
    }

    /** Says whether this JVM is fit for another case. */
    private boolean run(final String[] arguments) throws IOException {
        FileInputStream input = new FileInputStream("/dev/fd/0");
        FileOutputStream output = new FileOutputStream("/dev/fd/1"), errors = new FileOutputStream("/dev/fd/2");
        streams = new Closeable[] {input, output, errors};
        in = input.getFD();
        out = output.getFD();
        err = errors.getFD();
        System.setIn(new BufferedInputStream(input));
        System.setOut(new PrintStream(new BufferedOutputStream(output, 128), true));
        System.setErr(new PrintStream(new BufferedOutputStream(errors, 128), true));
        exitCode = 0;
        hasExited = false;
        Thread main = new Thread(threads, "main") {
            @Override
            public void run() {
                callMain(arguments[0], Arrays.copyOfRange(arguments, 1, arguments.length));
            }
        };
        main.setContextClassLoader(this);
        main.start();
        while (!hasExited && join(false, 0)) {}
        synchronized (Cases.class) {
            hasExited = true;
            closeStreams();
            Thread.interrupted();
        }
        for (int waits = 0; waits < UNWIND_MS && join(true, 1); ) waits++;
        return threads.activeCount() == 0 && !isDamaged;
    }

    /** Waits for one of the case's threads, and says whether there was any. */
    private static boolean join(boolean withDaemons, int mostMs) {
        Thread[] all = new Thread[threads.activeCount() + 8];
        threads.enumerate(all);
        for (Thread thread : all) {
            if (thread != null && (withDaemons || !thread.isDaemon())) {
                try {
                    thread.join(mostMs);
                } catch (InterruptedException exited) {
                    // The caller looks at `hasExited`.
                }
                return true;
            }
        }
        return false;
    }

    private void callMain(String name, String[] arguments) {
        try {
            Method main = loadClass(name).getMethod("main", String[].class);
            main.setAccessible(true);
            main.invoke(null, (Object) arguments);
        } catch (Throwable thrown) {
            synchronized (Cases.class) {
                if (hasExited) return;
                exitCode = 1;
            }
            Throwable error = thrown instanceof InvocationTargetException ? thrown.getCause() : thrown;
            hideOurFrames(error);
            Thread.currentThread().getUncaughtExceptionHandler().uncaughtException(Thread.currentThread(), error);
        }
    }

    private static void hideOurFrames(Throwable error) {
        for (int depth = 0; error != null && depth < 100; error = error.getCause(), depth++) {
            StackTraceElement[] frames = error.getStackTrace();
            int end = frames.length;
            while (end > 0 && frames[end - 1].getClassName().matches("nscell\\..*|.*\\.(reflect|misc|invoke)\\..*")) end--;
            error.setStackTrace(Arrays.copyOf(frames, end));
        }
    }

    @Override
    protected Class<?> findClass(String name) throws ClassNotFoundException {
        if (name.equals(Cases.class.getName())) return Cases.class;
        byte[] code = patched.get(name);
        if (code == null) {
            URL file = findResource(name.replace('.', '/') + ".class");
            if (file == null) throw new ClassNotFoundException(name);
            try (InputStream stream = file.openStream()) {
                ByteArrayOutputStream whole = new ByteArrayOutputStream();
                byte[] chunk = new byte[8192];
                for (int length; (length = stream.read(chunk)) > 0; ) whole.write(chunk, 0, length);
                patched.put(name, code = redirect(whole.toByteArray()));
            } catch (IOException error) {
                throw new ClassNotFoundException(name, error);
            }
        }
        return defineClass(name, code, 0, code.length);
    }

    /** Adds this class to a class file's constant pool, and points the references that it stands in for at it. */
    private static byte[] redirect(byte[] code) throws IOException {
        ByteBuffer file = ByteBuffer.wrap(code);
        int count = file.getChar(8), end = 10;
        int[] starts = new int[count];
        for (int index = 1; index < count; index++) {
            int tag = code[starts[index] = end];
            // The size of each kind of constant, by its tag. A text has a length, and a long or a double takes two places.
            end += tag == 1 ? 3 + file.getChar(end + 1) : "   5599335555  435533".charAt(tag) - '0';
            if (tag == 5 || tag == 6) index++;
        }
        for (int start : starts) {
            if (start == 0 || code[start] != 9 && code[start] != 10) continue;
            String owner = nameOf(file, starts, start + 1), member = nameOf(file, starts, start + 3);
            boolean isExit = owner.equals("java/lang/System") && member.equals("exit");
            if (isExit || owner.equals("java/io/FileDescriptor") && code[start] == 9) file.putChar(start + 1, (char) (count + 1));
        }
        file.putChar(8, (char) (count + 2));
        ByteArrayOutputStream result = new ByteArrayOutputStream();
        DataOutputStream writer = new DataOutputStream(result);
        writer.write(code, 0, end);
        writer.writeByte(1);
        writer.writeUTF("nscell/Cases");
        writer.writeByte(7);
        writer.writeShort(count);
        writer.write(code, end, code.length - end);
        return result.toByteArray();
    }

    /** The name of the class, or of the member, whose index lies at {@code offset}. */
    private static String nameOf(ByteBuffer file, int[] starts, int offset) throws IOException {
        int text = starts[file.getChar(starts[file.getChar(offset)] + 1)];
        return new String(file.array(), text + 3, file.getChar(text + 1), "UTF-8");
    }
}
