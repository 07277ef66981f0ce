# One image for every command, the converter included. It has not run on a TPU.
# From the repository's root: docker build -f deploy/Dockerfile -t IMAGE .
FROM python:3.12-slim

WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY sharding sharding
COPY kvstore kvstore
COPY glm_jax glm_jax
COPY serving serving
COPY experiments experiments
RUN pip install --no-cache-dir --constraint constraints.txt ".[tpu]"

WORKDIR /
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["python", "-m"]
CMD ["serving", "--host=0.0.0.0"]
