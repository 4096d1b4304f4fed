import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):

    initial = True

    dependencies = [
        ('accounts', '0001_initial'),
    ]

    operations = [
        migrations.CreateModel(
            name='Drop',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('process', models.CharField(max_length=32)),
                ('service', models.CharField(max_length=200)),
                ('what', models.TextField(choices=[('content', 'Content'), ('steps', 'Steps'), ('paid_steps', 'Paid Steps')])),
                ('reason', models.TextField(choices=[('no_room', "the SDK's memory or spool was full"), ('too_large', 'too large for the tracker or a proxy before it'), ('rejected', 'rejected by the tracker'), ('unreadable', 'could not be encoded or read back')])),
                ('count', models.BigIntegerField()),
                ('last_us', models.BigIntegerField()),
                ('project', models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name='drops', to='accounts.project')),
            ],
            options={
                'indexes': [models.Index(models.F('project'), models.F('last_us'), name='drop_by_time')],
                'constraints': [models.UniqueConstraint(fields=('project', 'process', 'what', 'reason'), name='one_drop')],
            },
        ),
        migrations.CreateModel(
            name='Name',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('kind', models.TextField()),
                ('name', models.TextField()),
                ('day', models.IntegerField()),
                ('project', models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name='+', to='accounts.project')),
            ],
            options={
                'indexes': [models.Index(models.F('project'), models.F('day'), models.F('kind'), name='name_by_day')],
                'constraints': [models.UniqueConstraint(fields=('project', 'kind', 'name'), name='one_name')],
            },
        ),
    ]
